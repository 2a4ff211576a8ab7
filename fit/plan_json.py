"""The parts of a plan as JSON. Keys are only ever added (docs/json.md)."""

from fit.llamacpp.overrides import rule_effects
from fit.memory.breakdown import DeviceMemory
from fit.placement import Placement
from fit.speed.prediction import Speed
from gguf_tools.model import Model

FORMAT = 1


def model_json(model: Model) -> dict[str, object]:
    return {"name": model.name, "architecture": model.architecture, "bytes": model.size}


def rules_json(model: Model, placement: Placement) -> list[dict[str, object]]:
    """Return each `-ot` rule with the tensors that it takes."""
    rows: list[dict[str, object]] = []
    for rule, taken in zip(placement.rules, rule_effects(model, placement.rules), strict=True):
        size = sum(tensor.size for tensor in taken)
        rows.append({"pattern": rule.pattern, "device": rule.device, "tensors": len(taken), "bytes": size})
    return rows


def device_json(use: DeviceMemory, layers: int) -> dict[str, object]:
    return {
        "name": use.name,
        "description": use.description,
        "layers": layers,
        "free_bytes": use.free_bytes,
        "weights_bytes": use.weights_bytes,
        "cache_bytes": use.cache_bytes,
        "compute_bytes": use.compute_bytes,
        "allowance_bytes": use.allowance_bytes,
        "extra_bytes": use.extra_bytes,
        "extras": {f"{cost.name}_bytes": cost.size for cost in use.extras},
        "paged_bytes": use.paged_bytes,
        "spare_bytes": use.spare_bytes,
        "shortfall_bytes": use.shortfall_bytes,
    }


def speed_json(speed: Speed) -> dict[str, object]:
    return {
        "decode_tps": speed.decode_tps,
        "prefill_tps": speed.prefill_tps,
        "decode_range": list(speed.decode_range),
        "prefill_range": list(speed.prefill_range),
        "depth": speed.depth,
        "bottleneck": speed.bottleneck,
        "hit_rate": speed.hit_rate,
        "acceptance": speed.acceptance,
        "limit": speed.limit and speed.limit.value,
    }
