"""What the families have in common: a configuration, and the parts that blocks are made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Shapes = dict[str, tuple[int, ...]]  # by tensor name; ".weight" is implied where a name has no suffix

STATE_SIZE = 128  # the head size of Qwen's and Kimi-Linear's recurrent blocks
CONV_KERNEL = 4
STREAMS = 4  # the copies of the residual in a model with hyper-connections
INDEXER_HEAD_SIZE = 128


@dataclass(frozen=True)
class Size:
    """A configuration. Each family reads the fields that apply to it."""

    blocks: int = 4  # without NextN blocks
    width: int = 256
    feed_forward: int = 512
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    vocab: int = 1024
    context: int = 8192
    tied: bool = False  # no output matrix: the embeddings serve as one
    experts: int = 0
    experts_used: int = 0
    expert_width: int = 256
    fused: bool = False  # the experts' gate and up are one tensor (deepseek2, qwen35)
    dense_blocks: int = 0  # leading blocks without experts (deepseek2, kimi_linear)
    query_rank: int = 1536  # deepseek2, deepseek4
    window: int = 128  # gemma3, gemma4, gpt_oss, deepseek4
    state_heads: int = 32  # qwen35, qwen4exp
    nextn: int = 0  # deepseek2, deepseek4, qwen35, qwen4exp
    ngram_rows: int = 1024  # in the table of n-gram embeddings (qwen4exp)


@dataclass(frozen=True)
class Blueprint:
    architecture: str
    keys: Mapping[str, object]  # without the architecture's prefix
    shapes: Shapes
    # By type, what stands in where a row is too narrow for its blocks. Q8_0 does for those not listed.
    narrow_types: Mapping[str, str] = field(default_factory=dict)


def stack(
    architecture: str,
    size: Size,
    own_keys: Mapping[str, object],
    block: Callable[[int], Shapes],
    outside: Shapes | None = None,
) -> Blueprint:
    """Return a model of `block(0)`, `block(1)` and so on. `outside` takes the place of the usual output norm."""
    shapes: Shapes = {"token_embd": (size.width, size.vocab)}
    shapes |= outside or norms(size, "output_norm")
    if not size.tied:
        shapes["output"] = (size.width, size.vocab)
    nextn = {"nextn.eh_proj": (2 * size.width, size.width)} | norms(size, "nextn.enorm", "nextn.hnorm")
    for index in range(size.blocks + size.nextn):
        tensors = dict(block(index))
        if index >= size.blocks:
            for name, shape in nextn.items():
                tensors.setdefault(name, shape)
        for name, shape in tensors.items():
            shapes[f"blk.{index}.{name}"] = shape
    return Blueprint(architecture, _common_keys(size) | dict(own_keys), shapes)


def _common_keys(size: Size) -> dict[str, object]:
    keys: dict[str, object] = {
        "block_count": size.blocks + size.nextn,
        "context_length": size.context,
        "embedding_length": size.width,
        "feed_forward_length": size.feed_forward,
        "vocab_size": size.vocab,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.kv_heads,
        "attention.key_length": size.head_size,
        "attention.value_length": size.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if size.experts:
        keys |= {"expert_count": size.experts, "expert_used_count": size.experts_used}
        keys["expert_feed_forward_length"] = size.expert_width
    if size.nextn:
        keys["nextn_predict_layers"] = size.nextn
    return keys


def norms(size: Size, *names: str) -> Shapes:
    return dict.fromkeys(names, (size.width,))


def head_norms(size: Size) -> Shapes:
    return {"attn_q_norm": (size.head_size,), "attn_k_norm": (size.head_size,)}


def attention(size: Size) -> Shapes:
    queries = size.heads * size.head_size
    keys = size.kv_heads * size.head_size
    return {
        "attn_q": (size.width, queries),
        "attn_k": (size.width, keys),
        "attn_v": (size.width, keys),
        "attn_output": (queries, size.width),
    }


def gated(size: Size, hidden: int, suffix: str = "", *stacked: int) -> Shapes:
    """Return the gate, up and down of a feed-forward block."""
    inward = (size.width, hidden, *stacked)
    outward = (hidden, size.width, *stacked)
    return {f"ffn_gate{suffix}": inward, f"ffn_up{suffix}": inward, f"ffn_down{suffix}": outward}


def experts(size: Size, hidden: int) -> Shapes:
    """Return the router and the routed experts."""
    shapes = {"ffn_gate_inp": (size.width, size.experts)} | gated(size, hidden, "_exps", size.experts)
    if size.fused:
        del shapes["ffn_gate_exps"], shapes["ffn_up_exps"]
        shapes["ffn_gate_up_exps"] = (size.width, 2 * hidden, size.experts)
    return shapes


def shared_expert(size: Size) -> Shapes:
    return gated(size, size.expert_width, "_shexp")
