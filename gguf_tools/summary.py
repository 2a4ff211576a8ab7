"""A GGUF's facts as plain data: what `rigfit inspect --json` prints. Keys are only ever added."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from gguf_tools.assemble import Files
from gguf_tools.drafters import drafter_kind
from gguf_tools.kinds import kind_of
from gguf_tools.model import Layer, Model, Role, Shard, Tensor
from gguf_tools.shards import quant_in
from gguf_tools.types import file_type_name


def parameters(model: Model) -> int:
    return sum(tensor.elements for tensor in model.tensors)


def active_parameters(model: Model) -> int:
    """Counted as model cards do: the embeddings and the chosen experts, without NextN blocks or per-layer tables."""
    nextn = {index for index, layer in enumerate(model.layers) if layer.nextn}
    total = 0
    for tensor in model.tensors:
        if tensor.layer in nextn or tensor.name.startswith("per_layer_token_embd"):
            continue
        share = model.used_share if tensor.role is Role.EXPERT else 1
        total += round(tensor.elements * share)
    return total


def bits_per_weight(model: Model) -> float:
    return 8 * model.size / max(1, parameters(model))


def quant_name(model: Model) -> str:
    """The file's name says it best: `general.file_type` has no value for a mix such as UD-Q2_K_XL."""
    named = quant_in("/".join(model.path.replace("\\", "/").split("/")[-2:]))
    commonest = next(iter(_totals(model.tensors, lambda tensor: tensor.type.name)), "")
    return named or file_type_name(model.metadata.get("general.file_type")) or commonest


def summarize(files: Files) -> dict[str, Any]:
    """Return what the headers say.

    - `kind`: "model", "drafter", "projector", "adapter", "vocabulary", "imatrix", "control-vector" or "other".
    - `spec_type`: the --spec-type that runs a drafter, or null.
    - `origin`, `path`: "local", "remote" or "example", and what -m takes.
    - `shards`: each file's `location`, `bytes` and `missing_bytes`.
    - `name`, `architecture`, `gguf_version`, `big_endian`, `block_count`, `context_length`, `embedding_length`,
      `vocab_size`, `tied_output`: from the header.
    - `quant`, `bytes`, `bits_per_weight`: of all tensors together.
    - `parameters`, `active_parameters`: active ones include the embeddings, and leave out unchosen experts and NextN
      layers.
    - `experts`: `total`, `used` and `shared`, or null.
    - `mla`: `kv_lora_rank` and `q_lora_rank`, or null.
    - `layers`: each one's `heads`, `kv_heads`, `key_length`, `value_length`, `mla`, `sliding_window`, `recurrent`,
      `state_bytes`, `owns_cache` and `nextn`.
    - `types`, `roles`: the `tensors`, `bytes` and `parameters` of each tensor type and each role.
    - `tensors`: each one's `name`, `shape`, `type`, `bytes`, `role` and `layer`.
    - `metadata`: the header's keys, without the tokenizer's arrays, arrays of more than 4,096 items, and strings of
      more than 1 MiB.
    """
    model = files.model
    drafter = drafter_kind(model)
    return {
        "name": model.name,
        "kind": kind_of(model).value,
        "spec_type": drafter.spec_type if drafter else None,
        "architecture": model.architecture,
        "origin": model.origin.value,
        "path": model.path,
        "gguf_version": files.header.version,
        "big_endian": files.header.big_endian,
        "quant": quant_name(model),
        "bytes": model.size,
        "bits_per_weight": bits_per_weight(model),
        "parameters": parameters(model),
        "active_parameters": active_parameters(model),
        "context_length": model.context_length,
        "embedding_length": model.embedding_length,
        "vocab_size": model.vocab_size,
        "tied_output": model.tied_output,
        "block_count": len(model.layers),
        "experts": _experts(model),
        "mla": _mla(model),
        "shards": [_shard(shard) for shard in model.shards],
        "types": _totals(model.tensors, lambda tensor: tensor.type.name),
        "roles": _totals(model.tensors, lambda tensor: tensor.role.value),
        "layers": [_layer(layer) for layer in model.layers],
        "metadata": {key: _finite(value) for key, value in model.metadata.items()},
        "tensors": [_tensor(tensor) for tensor in model.tensors],
    }


def _shard(shard: Shard) -> dict[str, object]:
    return {"location": shard.location, "bytes": shard.size, "missing_bytes": shard.missing}


def _experts(model: Model) -> dict[str, int] | None:
    if not model.expert_count:
        return None
    # Qwen's files have a shared expert and no key that counts it.
    shared = model.number("expert_shared_count")
    if not shared and any(tensor.role is Role.SHARED_EXPERT for tensor in model.tensors):
        shared = 1
    return {"total": model.expert_count, "used": model.experts_used, "shared": shared}


def _mla(model: Model) -> dict[str, int] | None:
    ranks = {key: model.number(f"attention.{key}") for key in ("kv_lora_rank", "q_lora_rank")}
    return ranks if ranks["kv_lora_rank"] else None


def _layer(layer: Layer) -> dict[str, object]:
    return {
        "heads": layer.heads,
        "kv_heads": layer.kv_heads,
        "key_length": layer.key_size,
        "value_length": layer.value_size,
        "mla": layer.mla,
        "sliding_window": layer.window,
        "recurrent": layer.state_bytes > 0,
        "state_bytes": layer.state_bytes,
        "owns_cache": layer.owns_cache,
        "nextn": layer.nextn,
    }


def _tensor(tensor: Tensor) -> dict[str, object]:
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "type": tensor.type.name,
        "bytes": tensor.size,
        "role": tensor.role.value,
        "layer": tensor.layer,
    }


def _totals(tensors: Iterable[Tensor], group: Callable[[Tensor], str]) -> dict[str, dict[str, int]]:
    """The largest group comes first."""
    totals: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        total = totals.setdefault(group(tensor), {"tensors": 0, "bytes": 0, "parameters": 0})
        total["tensors"] += 1
        total["bytes"] += tensor.size
        total["parameters"] += tensor.elements
    return dict(sorted(totals.items(), key=lambda item: -item[1]["bytes"]))


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
