"""Qwen's hybrids, in which three blocks in four are recurrent."""

from dataclasses import replace

from gguf_tools.families import parts
from gguf_tools.families.parts import CONV_KERNEL, INDEXER_HEAD_SIZE, STATE_SIZE, STREAMS, Blueprint, Shapes, Size
from gguf_tools.header import UInt64

_ATTENTION_INTERVAL = 4

# As in the header of Qwen3.8-Flash-Next.
_STREAM_RANK = 320
_INDEXER_HEADS = 4
_POOLED_TOKENS = 4
_NGRAM_BLOCK = 1
_NGRAM_SIZE = 3
_NGRAM_HEADS = 16

# tensor_type_fallback in src/llama-quant.cpp. Its experts are 640 wide, which is not whole blocks of 256.
_NARROW_TYPES = {
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL"),
    **dict.fromkeys(("Q2_K", "Q3_K"), "Q4_0"),
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
}


def qwen35(size: Size) -> Blueprint:
    """With experts, this is qwen35moe."""
    rest = parts.norms(size, "attn_norm", "post_attention_norm") | _feed_forward(size)
    name = "qwen35moe" if size.experts else "qwen35"
    return parts.stack(name, size, _keys(size), lambda index: _mixer(size, index) | rest)


def qwen4exp(size: Size) -> Blueprint:
    """qwen35moe with hyper-connections in place of norms, sparse attention and a table of n-gram embeddings."""
    blocks = range(size.blocks + size.nextn)
    keys = _keys(size) | _ngram_keys(size)
    keys |= {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": _STREAM_RANK,
        "attention.indexer.head_count": _INDEXER_HEADS,
        "attention.indexer.key_length": INDEXER_HEAD_SIZE,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": tuple(_POOLED_TOKENS if _attends(size, index) else 0 for index in blocks),
    }
    outside = _stream_mixer(size, "output_hc")
    outside["per_layer_token_embd"] = (size.width // _NGRAM_HEADS, size.ngram_rows)
    blueprint = parts.stack("qwen4exp", size, keys, lambda index: _qwen4_block(size, index), outside)
    return replace(blueprint, narrow_types=_NARROW_TYPES)


def _attends(size: Size, index: int) -> bool:
    return (index + 1) % _ATTENTION_INTERVAL == 0 or index >= size.blocks


def _groups(size: Size) -> int:
    return min(16, size.state_heads)


def _keys(size: Size) -> dict[str, object]:
    keys: dict[str, object] = {
        "rope.dimension_count": 64,
        "rope.dimension_sections": (11, 11, 10, 0),
        "full_attention_interval": _ATTENTION_INTERVAL,
        "ssm.conv_kernel": CONV_KERNEL,
        "ssm.inner_size": size.state_heads * STATE_SIZE,
        "ssm.state_size": STATE_SIZE,
        "ssm.time_step_rank": size.state_heads,
        "ssm.group_count": _groups(size),
    }
    if size.experts:
        keys["expert_shared_feed_forward_length"] = size.expert_width
    return keys


def _mixer(size: Size, index: int) -> Shapes:
    """Return the block's gated attention, or its gated delta net."""
    if _attends(size, index):
        queries_and_gates = (size.width, 2 * size.heads * size.head_size)
        return parts.attention(size) | parts.head_norms(size) | {"attn_q": queries_and_gates}
    inner = size.state_heads * STATE_SIZE
    convolved = inner + 2 * _groups(size) * STATE_SIZE
    return {
        "attn_qkv": (size.width, convolved),
        "attn_gate": (size.width, inner),
        "ssm_conv1d": (CONV_KERNEL, convolved),
        "ssm_dt.bias": (size.state_heads,),
        "ssm_a": (size.state_heads,),
        "ssm_alpha": (size.width, size.state_heads),
        "ssm_beta": (size.width, size.state_heads),
        "ssm_norm": (STATE_SIZE,),
        "ssm_out": (inner, size.width),
    }


def _feed_forward(size: Size) -> Shapes:
    if not size.experts:
        return parts.gated(size, size.feed_forward)
    shared = parts.shared_expert(size) | {"ffn_gate_inp_shexp": (size.width,)}
    return parts.experts(size, size.expert_width) | shared


def _qwen4_block(size: Size, index: int) -> Shapes:
    streams = STREAMS * size.width
    block = _mixer(size, index) | _feed_forward(size)
    for name in ("hc_attn", "hc_ffn"):
        block |= _stream_mixer(size, name)
        block[f"{name}_inject"] = (streams, STREAMS)
    if _attends(size, index):
        block["indexer.q_proj"] = (size.width, _INDEXER_HEADS * INDEXER_HEAD_SIZE)
        block["indexer.k_proj"] = (size.width, INDEXER_HEAD_SIZE)
        block |= dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (INDEXER_HEAD_SIZE,))
    if index == _NGRAM_BLOCK:
        block["ple_key"] = (size.width, streams)
        block["ple_value"] = (size.width, size.width)
        block["ple_conv1d"] = (CONV_KERNEL, streams)
        block |= dict.fromkeys(("ple_norm_key", "ple_norm_query", "ple_norm_conv"), (streams,))
    if index >= size.blocks:
        block |= _stream_mixer(size, "nextn.hc_head")
        block["nextn.hnorm"] = (streams,)
    return block


def _stream_mixer(size: Size, name: str) -> Shapes:
    streams = STREAMS * size.width
    return {f"{name}_norm": (streams,), f"{name}_down": (streams, _STREAM_RANK), f"{name}_up": (_STREAM_RANK, streams)}


def _ngram_keys(size: Size) -> dict[str, object]:
    """The hash's multipliers and the heads' equal ranges are stand-ins: neither changes a size."""
    rows = size.ngram_rows // _NGRAM_HEADS
    return {
        "embedding_length_per_layer_input": size.width // _NGRAM_HEADS,
        "ple.layers": (_NGRAM_BLOCK,),
        "ple.ngram_size": _NGRAM_SIZE,
        "ple.heads_per_ngram": _NGRAM_HEADS // (_NGRAM_SIZE - 1),
        "ple.conv_kernel": CONV_KERNEL,
        "ple.eos_token_id": 0,
        "ple.layer_multipliers": (UInt64(3), UInt64(5), UInt64(7)),
        "ple.head_offsets": tuple(UInt64(head * rows) for head in range(_NGRAM_HEADS)),
        "ple.head_vocab_sizes": (UInt64(rows),) * _NGRAM_HEADS,
    }
