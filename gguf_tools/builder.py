"""A Model from shapes alone, for examples and tests: `build(families.llama(Size(blocks=32)), "Q4_K_M")`.

`skeleton.write_skeleton` turns it into a sparse GGUF.
"""

from typing import NamedTuple

from gguf_tools.assemble import Files, ModelFile
from gguf_tools.families import Blueprint
from gguf_tools.header import DEFAULT_ALIGNMENT, Header, TensorInfo, padded
from gguf_tools.model import Model, Origin, Role, TensorType
from gguf_tools.roles import classify
from gguf_tools.types import type_named


class Mix(NamedTuple):
    """The type of each kind of matrix."""

    bulk: str  # the experts, or a dense model's feed-forward blocks
    down: str  # their down projections
    best_down: str  # the same, in the half of the blocks that llama-quantize favours
    attention: str
    rest: str  # embeddings, and whatever else every token of an MoE reads
    output: str


# Simplified from src/llama-quant.cpp. Any other ggml type stands for a file of that type throughout.
MIXES = {
    "IQ1_S": Mix("IQ1_S", "IQ1_S", "IQ1_S", "Q4_K", "Q4_K", "Q6_K"),
    "IQ2_XXS": Mix("IQ2_XXS", "IQ2_XXS", "IQ2_XXS", "Q4_K", "Q4_K", "Q6_K"),
    "Q2_K": Mix("Q2_K", "Q3_K", "Q3_K", "Q3_K", "Q4_K", "Q6_K"),
    "IQ3_XXS": Mix("IQ3_XXS", "IQ3_XXS", "IQ3_S", "Q4_K", "Q4_K", "Q6_K"),
    "Q3_K_M": Mix("Q3_K", "Q4_K", "Q4_K", "Q4_K", "Q4_K", "Q6_K"),
    "IQ4_XS": Mix("IQ4_XS", "IQ4_XS", "IQ4_XS", "IQ4_XS", "IQ4_XS", "Q6_K"),
    "MXFP4": Mix("MXFP4", "MXFP4", "MXFP4", "Q8_0", "Q8_0", "Q8_0"),
    "Q4_0": Mix("Q4_0", "Q4_0", "Q4_0", "Q4_0", "Q4_0", "Q6_K"),
    "Q4_K_M": Mix("Q4_K", "Q4_K", "Q6_K", "Q4_K", "Q4_K", "Q6_K"),
    "Q5_K_M": Mix("Q5_K", "Q5_K", "Q6_K", "Q5_K", "Q5_K", "Q6_K"),
}

_UNQUANTIZED = (".bias", "ssm_a", "ffn_gate_inp", "_ape", "_fn")
_LATENT_PROJECTIONS = ("attn_kv_a_mqa", "attn_k_b", "attn_v_b")


def build(blueprint: Blueprint, quant: str = "Q4_K_M", name: str = "generated") -> Model:
    return build_files(blueprint, quant, name, f"example:{name}").model


def build_files(blueprint: Blueprint, quant: str, name: str, source: str) -> Files:
    mix = MIXES.get(quant.upper()) or Mix(*[quant] * len(Mix._fields))
    metadata: dict[str, object] = {"general.architecture": blueprint.architecture, "general.name": name}
    metadata |= {f"{blueprint.architecture}.{key}": value for key, value in blueprint.keys.items()}
    blocks = 1 + max(classify(tensor)[1] or 0 for tensor in blueprint.shapes)
    infos = []
    offset = 0
    for tensor, shape in blueprint.shapes.items():
        wanted = _type_for(tensor, shape, mix, blueprint, blocks)
        tensor_type = _fitting(wanted, shape[0], blueprint)
        full_name = tensor if tensor.endswith((".bias", "ssm_a")) else f"{tensor}.weight"
        infos.append(TensorInfo(full_name, shape, tensor_type.id, offset))
        offset += padded(tensor_type.tensor_bytes(shape), DEFAULT_ALIGNMENT)
    path = f"{name}-{quant.upper()}.gguf"
    return Files(source, Origin.EXAMPLE, path, (ModelFile(path, Header(metadata, tuple(infos))),))


def _type_for(name: str, shape: tuple[int, ...], mix: Mix, blueprint: Blueprint, blocks: int) -> str:
    role, block = classify(name)
    if len(shape) == 1 or name.endswith(_UNQUANTIZED) or "conv1d" in name:
        return "F32"
    if name.endswith("tid2eid"):
        return "I32"
    if name == "per_layer_token_embd" and mix.rest.endswith(("_K", "_XS")):
        return "IQ4_NL"  # as in the published quants of Qwen3.8-Flash-Next
    if role is Role.OUTPUT or (role is Role.EMBEDDING and "output" not in blueprint.shapes):
        return mix.output
    if name.endswith(_LATENT_PROJECTIONS) and type_named(mix.attention).quantized:
        return "Q8_0"
    if name.endswith("attn_qkv") and "expert_count" not in blueprint.keys:
        return mix.best_down if _favoured(block or 0, blocks) else mix.attention
    if role is Role.ATTENTION and not name.endswith("attn_q_a"):
        return mix.attention
    if role is not (Role.EXPERT if "expert_count" in blueprint.keys else Role.FEED_FORWARD):
        return mix.rest
    if "down" not in name:
        return mix.bulk
    return mix.best_down if _favoured(block or 0, blocks) else mix.down


def _favoured(block: int, blocks: int) -> bool:
    """`use_more_bits` in src/llama-quant.cpp: both ends, and every third block between them."""
    first, last = blocks // 8, 7 * blocks // 8
    return not first <= block < last or (block - first) % 3 == 2


def _fitting(name: str, row: int, blueprint: Blueprint) -> TensorType:
    """Return the named type, or one with smaller blocks where a row is not whole blocks of it."""
    choices = map(type_named, (name, blueprint.narrow_types.get(name, "Q8_0"), "F16"))
    return next(choice for choice in choices if row % choice.block_elements == 0)
