"""A plan as JSON. Keys are only ever added (docs/json.md)."""

from typing import TYPE_CHECKING

from fit.hardware.rpc import worker_commands
from fit.llamacpp.overrides import rule_effects
from fit.memory.breakdown import DeviceMemory
from fit.speed.prediction import Speed

if TYPE_CHECKING:
    from fit.plan import Plan

FORMAT = 1


def plan_json(plan: "Plan") -> dict[str, object]:
    job, placement, settings = plan.job, plan.launch.placement, plan.launch.settings
    effects = zip(placement.rules, rule_effects(job.model, placement.rules), strict=True)
    return {
        "format": FORMAT,
        "fits": plan.fits,
        "verified": plan.verified,
        "model": {"name": job.model.name, "architecture": job.model.architecture, "bytes": job.model.size},
        "context": settings.n_ctx_seq,
        "parallel": settings.n_parallel,
        "argv": plan.argv,
        "env": plan.env,
        "prefix": plan.prefix,
        "workers": worker_commands(job.rig, placement),
        "devices": [device_json(use, placement.layer_devices[:-1].count(use.name)) for use in plan.devices],
        "rules": [
            {"pattern": rule.pattern, "device": rule.device, "tensors": len(taken), "bytes": sum(t.size for t in taken)}
            for rule, taken in effects
        ],
        "speed": _speed(plan.speed),
        "expert_ways": [
            {
                "name": way.name,
                "chosen": way.chosen,
                "fits": way.fits,
                "cache_bytes": way.cache_bytes,
                **_speed(way.speed),
            }
            for way in plan.expert_ways
        ],
        "conversations_in_ram": plan.conversations_in_ram,
        "findings": [finding.to_dict() for finding in plan.findings],
    }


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


def _speed(speed: Speed) -> dict[str, object]:
    return {
        "decode_tps": speed.decode_tps,
        "prefill_tps": speed.prefill_tps,
        "decode_range": list(speed.decode_range),
        "prefill_range": list(speed.prefill_range),
        "depth": speed.depth,
        "bottleneck": speed.bottleneck,
        "hit_rate": speed.hit_rate,
    }
