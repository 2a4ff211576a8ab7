"""DeepSeek's families, and those that took its latent attention (MLA) and its shared expert."""

from gguf_tools.families import parts
from gguf_tools.families.parts import CONV_KERNEL, INDEXER_HEAD_SIZE, STATE_SIZE, STREAMS, Blueprint, Shapes, Size

# The MLA head of DeepSeek V2 and all its descendants.
_KV_RANK = 512
_ROPE_SIZE = 64
_NOPE_SIZE = 128

# As in the header of DeepSeek-V4-Flash.
_OUTPUT_RANK = 1024
_HEADS_PER_GROUP = 8
_INDEXER_HEADS = 64
_HASH_BLOCKS = 3  # these route by the token's id
_UNCOMPRESSED_BLOCKS = 2
_SPARSE_RATIO = 4  # tokens to a compressed row, in blocks with an indexer
_DENSE_RATIO = 128


def deepseek2(size: Size) -> Blueprint:
    """DeepSeek V3 and Kimi K2. As in the engine, 26 or 27 blocks mean the "lite" variant."""
    query_width = size.heads * (_NOPE_SIZE + _ROPE_SIZE)
    lite = size.blocks in (26, 27)
    query: Shapes = {"attn_q": (size.width, query_width)} if lite else _low_rank_query(size, query_width)
    keys = _mla_keys(size) | {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": size.query_rank,
        "expert_weights_scale": 2.5,
        "expert_weights_norm": True,
    }
    return parts.stack("deepseek2", size, keys, lambda index: query | _mla(size) | _feed_forward(size, index))


def kimi_linear(size: Size) -> Blueprint:
    """Every fourth block and the last have MLA. The others are recurrent."""
    attending = {"attn_q": (size.width, size.heads * (_NOPE_SIZE + _ROPE_SIZE))} | _mla(size)
    attends = [(index + 1) % 4 == 0 or index + 1 == size.blocks for index in range(size.blocks + size.nextn)]
    keys = _mla_keys(size) | {
        "attention.head_count_kv": tuple(map(int, attends[: size.blocks])),
        "ssm.conv_kernel": CONV_KERNEL,
        "kda.head_dim": STATE_SIZE,
    }

    def block(index: int) -> Shapes:
        mixer = attending if attends[index] else _delta_attention(size)
        return mixer | _feed_forward(size, index)

    return parts.stack("kimi-linear", size, keys, block)


def deepseek4(size: Size) -> Blueprint:
    """Every block attends to a short window, and most also to a compressed cache of the whole context."""
    blocks = range(size.blocks + size.nextn)
    keys = {
        "rope.dimension_count": _ROPE_SIZE,
        "attention.q_lora_rank": size.query_rank,
        "attention.sliding_window": size.window,
        "attention.output_group_count": _output_groups(size),
        "attention.output_lora_rank": _OUTPUT_RANK,
        "attention.compress_ratios": tuple(_compress_ratio(size, index) for index in blocks),
        "attention.compress_rope_freq_base": 160_000.0,
        "attention.indexer.head_count": _INDEXER_HEADS,
        "attention.indexer.key_length": INDEXER_HEAD_SIZE,
        "attention.indexer.top_k": 512,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "hash_layer_count": _HASH_BLOCKS,
        "expert_shared_count": 1,
        "expert_gating_func": 4,  # the square root of softplus
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": (10.0,) * len(blocks),
    }
    outside = parts.norms(size, "output_norm") | _stream_mixer(size, "output_hc", STREAMS, scales=1)
    return parts.stack("deepseek4", size, keys, lambda index: _deepseek4_block(size, index), outside)


def _low_rank_query(size: Size, query_width: int) -> Shapes:
    rank = size.query_rank
    return {"attn_q_a_norm": (rank,), "attn_q_a": (size.width, rank), "attn_q_b": (rank, query_width)}


def _mla(size: Size) -> Shapes:
    return {
        "attn_kv_a_norm": (_KV_RANK,),
        "attn_kv_a_mqa": (size.width, _KV_RANK + _ROPE_SIZE),
        "attn_k_b": (_NOPE_SIZE, _KV_RANK, size.heads),
        "attn_v_b": (_KV_RANK, _NOPE_SIZE, size.heads),
        "attn_output": (size.heads * _NOPE_SIZE, size.width),
    }


def _mla_keys(size: Size) -> dict[str, object]:
    return {
        "attention.kv_lora_rank": _KV_RANK,
        "attention.key_length": _KV_RANK + _ROPE_SIZE,
        "attention.value_length": _KV_RANK,
        "attention.key_length_mla": _NOPE_SIZE + _ROPE_SIZE,
        "attention.value_length_mla": _NOPE_SIZE,
        "rope.dimension_count": _ROPE_SIZE,
        "leading_dense_block_count": size.dense_blocks if size.experts else size.blocks + size.nextn,
        "expert_feed_forward_length": size.expert_width,
        "expert_shared_count": 1 if size.experts else 0,
        "expert_gating_func": 2,  # sigmoid
    }


def _delta_attention(size: Size) -> Shapes:
    inner = size.heads * STATE_SIZE
    shapes: Shapes = {
        "attn_output": (inner, size.width),
        "ssm_beta": (size.width, size.heads),
        "ssm_a": (1, size.heads),
        "ssm_dt.bias": (inner,),
        "ssm_norm": (STATE_SIZE,),
    }
    for projection in "qkv":
        shapes[f"attn_{projection}"] = (size.width, inner)
        shapes[f"ssm_conv1d_{projection}"] = (CONV_KERNEL, 1, inner)
    for gate in "fg":
        shapes[f"ssm_{gate}_a"] = (size.width, STATE_SIZE)
        shapes[f"ssm_{gate}_b"] = (STATE_SIZE, inner)
    return shapes


def _feed_forward(size: Size, index: int) -> Shapes:
    norms = parts.norms(size, "attn_norm", "ffn_norm")
    if index < size.dense_blocks or not size.experts:
        return norms | parts.gated(size, size.feed_forward)
    routed = parts.experts(size, size.expert_width) | {"exp_probs_b.bias": (size.experts,)}
    return norms | routed | parts.shared_expert(size)


def _output_groups(size: Size) -> int:
    return max(1, size.heads // _HEADS_PER_GROUP)


def _compress_ratio(size: Size, index: int) -> int:
    if not _UNCOMPRESSED_BLOCKS <= index < size.blocks:
        return 0
    return _DENSE_RATIO if index % 2 else _SPARSE_RATIO


def _deepseek4_block(size: Size, index: int) -> Shapes:
    query_width = size.heads * size.head_size
    groups = _output_groups(size)
    block = _low_rank_query(size, query_width) | {
        "attn_sinks": (size.heads,),
        "attn_kv": (size.width, size.head_size),
        "attn_kv_a_norm": (size.head_size,),
        "attn_output_a": (query_width // groups, groups * _OUTPUT_RANK),
        "attn_output_b": (groups * _OUTPUT_RANK, size.width),
    }
    for name in ("hc_attn", "hc_ffn"):
        block |= _stream_mixer(size, name, (2 + STREAMS) * STREAMS, scales=3)
    ratio = _compress_ratio(size, index)
    if ratio:
        block |= _compressor(size, "attn_compressor", size.head_size, ratio)
    if ratio == _SPARSE_RATIO:
        block |= _compressor(size, "indexer_compressor", INDEXER_HEAD_SIZE, ratio)
        block["indexer.proj"] = (size.width, _INDEXER_HEADS)
        block["indexer.attn_q_b"] = (size.query_rank, _INDEXER_HEADS * INDEXER_HEAD_SIZE)
    block |= _feed_forward(size, index)
    if index < _HASH_BLOCKS:
        del block["exp_probs_b.bias"]
        block["ffn_gate_tid2eid"] = (size.experts_used, size.vocab)
    return block


def _stream_mixer(size: Size, name: str, outputs: int, scales: int) -> Shapes:
    return {f"{name}_fn": (STREAMS * size.width, outputs), f"{name}_base": (outputs,), f"{name}_scale": (scales,)}


def _compressor(size: Size, name: str, head_size: int, ratio: int) -> Shapes:
    width = 2 * head_size if ratio == _SPARSE_RATIO else head_size  # its windows overlap
    return {
        f"{name}_kv": (size.width, width),
        f"{name}_gate": (size.width, width),
        f"{name}_ape": (width, ratio),
        f"{name}_norm": (head_size,),
    }
