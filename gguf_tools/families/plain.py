"""Families whose blocks all have plain attention, over the whole context or a sliding window."""

from dataclasses import replace

from gguf_tools.families.parts import Blueprint, Shapes, Size, attention, experts, gated, head_norms, norms, stack

_GEMMA_NORMS = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")


def llama(size: Size) -> Blueprint:
    """With experts, this is Mixtral."""
    feed_forward = experts(size, size.feed_forward) if size.experts else gated(size, size.feed_forward)
    block = norms(size, "attn_norm", "ffn_norm") | attention(size) | feed_forward
    return stack("llama", size, {}, lambda _: block)


def qwen3moe(size: Size) -> Blueprint:
    block = norms(size, "attn_norm", "ffn_norm") | attention(size) | head_norms(size)
    block |= experts(size, size.expert_width)
    return stack("qwen3moe", size, {}, lambda _: block)


def gemma3(size: Size) -> Blueprint:
    """Five blocks in six have a sliding window."""
    return stack("gemma3", size, {"attention.sliding_window": size.window}, lambda _: _gemma_block(size))


def gemma4(size: Size) -> Blueprint:
    """Five blocks in six have a sliding window. The sixth has fewer and larger KV heads, and one matrix for K and V."""
    full = replace(size, head_size=2 * size.head_size, kv_heads=max(1, size.kv_heads // 4))
    slides = tuple((index + 1) % 6 != 0 for index in range(size.blocks))
    keys = {
        "attention.sliding_window": size.window,
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": tuple(size.kv_heads if sliding else full.kv_heads for sliding in slides),
        "attention.key_length": full.head_size,
        "attention.value_length": full.head_size,
        "attention.key_length_swa": size.head_size,
        "attention.value_length_swa": size.head_size,
        "rope.dimension_count": full.head_size,
        "rope.dimension_count_swa": size.head_size,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    }
    scale: Shapes = {"layer_output_scale": (1,)}
    sliding_block = _gemma_block(size) | scale
    full_block = _gemma_block(full) | scale
    del full_block["attn_v"]
    outside = norms(size, "output_norm") | {"rope_freqs": (full.head_size // 2,)}
    return stack("gemma4", size, keys, lambda index: sliding_block if slides[index] else full_block, outside)


def _gemma_block(size: Size) -> Shapes:
    return norms(size, *_GEMMA_NORMS) | head_norms(size) | attention(size) | gated(size, size.feed_forward)


def gpt_oss(size: Size) -> Blueprint:
    """Every other block has a sliding window, and every matrix has a bias."""
    matrices = attention(size) | experts(size, size.expert_width)
    biases = {f"{name}.bias": shape[1:] for name, shape in matrices.items()}
    block = norms(size, "attn_norm", "post_attention_norm") | {"attn_sinks": (size.heads,)} | matrices | biases
    return stack("gpt-oss", size, {"attention.sliding_window": size.window}, lambda _: block)
