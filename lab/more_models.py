"""Full-size headers beyond the examples: one for each outlined architecture, and other proportions of the same ones.

They are for checking the estimate. Their shapes are like those of published models, but are not any model's.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from gguf_tools import families
from gguf_tools.examples import EXAMPLES
from gguf_tools.families import Blueprint, Shapes, Size

# fmt: off
_DENSE = Size(
    blocks=40, width=5120, feed_forward=25600, heads=40, kv_heads=8, head_size=128, vocab=151_936, context=131_072,
)
_SPARSE = replace(_DENSE, width=4096, feed_forward=1408, heads=96, experts=128, experts_used=8, expert_width=1408)
_HYBRID = Size(
    blocks=48, width=3072, feed_forward=17408, heads=32, kv_heads=2, head_size=256, vocab=248_320, context=262_144,
    experts=256, experts_used=8, expert_width=1024, state_heads=64,
)
_SMALL_MLA = Size(
    blocks=47, width=2048, feed_forward=10240, heads=20, vocab=154_880, context=202_752,
    experts=64, experts_used=4, expert_width=1536, dense_blocks=1, fused=True, nextn=1, query_rank=768,
)
# fmt: on
_VISION = {"rope.dimension_sections": (24, 20, 20, 0), "n_deepstack_layers": 3}
_GRANITE = {"logit_scale": 8.0, "residual_scale": 0.22, "embedding_scale": 12.0, "attention.scale": 0.01}
_HEAD_NORMS: Shapes = {"attn_q_norm": (128,), "attn_k_norm": (128,)}


def _variant(
    architecture: str,
    base: Blueprint,
    keys: Mapping[str, object] = {},
    each_block: Mapping[str, tuple[int, ...]] = {},
    without: str = "^$",
) -> Blueprint:
    blocks = {name.split(".")[1] for name in base.shapes if name.startswith("blk.")}
    shapes = {name: shape for name, shape in base.shapes.items() if not re.search(without, name)}
    shapes |= {f"blk.{block}.{name}": shape for block in sorted(blocks) for name, shape in each_block.items()}
    return Blueprint(architecture, {**base.keys, **keys}, shapes)


def _biases(size: Size) -> Shapes:
    heads = {"q": size.heads, "k": size.kv_heads, "v": size.kv_heads}
    return {f"attn_{part}.bias": (count * size.head_size,) for part, count in heads.items()}


def more_models() -> dict[str, Blueprint]:
    dense, sparse = families.llama(_DENSE), families.qwen3moe(_SPARSE)
    mixtral = families.llama(replace(_DENSE, feed_forward=14336, experts=8, experts_used=2))
    deepseek = families.deepseek2(EXAMPLES["deepseek-v3"].size)
    gemma = families.gemma3(replace(EXAMPLES["gemma-3-27b"].size, window=4096))
    glm: Shapes = {"exp_probs_b.bias": (128,), "post_attention_norm": (4096,), "ffn_down_shexp": (1408, 4096)}
    glm |= {"ffn_gate_shexp": (4096, 1408), "ffn_up_shexp": (4096, 1408)} | _biases(_SPARSE)
    minimax: Shapes = {"exp_probs_b.bias": (128,), "attn_q_norm": (12288,), "attn_k_norm": (1024,)}
    variants = (
        _variant("deepseek2", deepseek, {"expert_group_count": 8, "expert_group_used_count": 4}),
        _variant("gemma2", gemma, {"final_logit_softcapping": 30.0}, without="_[qk]_norm"),
        _variant("glm4moe", sparse, {"expert_shared_count": 1, "expert_weights_scale": 2.5}, glm, "ffn_norm"),
        _variant("granite", dense, _GRANITE),
        _variant("granitemoe", mixtral, _GRANITE),
        _variant("minimax-m2", sparse, {"expert_gating_func": 2}, minimax),
        _variant("mistral3", dense),
        _variant("qwen2", dense, each_block=_biases(_DENSE)),
        _variant("qwen3", dense, each_block=_HEAD_NORMS),
        _variant("qwen3vl", dense, _VISION, _HEAD_NORMS),
        _variant("qwen3vlmoe", sparse, _VISION),
        _variant("seed_oss", dense, each_block={"post_attention_norm": (5120,)}, without="ffn_norm"),
    )
    return {one.architecture: one for one in variants} | {
        "qwen3next": _qwen3next(),
        "dense hybrid": families.qwen35(replace(_HYBRID, experts=0, experts_used=0)),
        "fused hybrid with NextN": families.qwen35(replace(_HYBRID, fused=True, nextn=1)),
        "fused MLA with NextN": families.deepseek2(_SMALL_MLA),
        "few large experts": mixtral,
        "ungrouped and tied": families.llama(replace(_DENSE, kv_heads=40, tied=True, context=16384)),
    }


def _qwen3next() -> Blueprint:
    base = families.qwen35(_HYBRID)
    shapes = {name: shape for name, shape in base.shapes.items() if not re.search("ssm_(alpha|beta)", name)}
    shapes |= {name.replace("beta", "ba"): (3072, 128) for name in base.shapes if "ssm_beta" in name}
    return Blueprint("qwen3next", {key: value for key, value in base.keys.items() if "sections" not in key}, shapes)
