"""A preset as TOML. runtime/presets/schema.py has the keys."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tomli_w

from fit.hardware.rig import HOST
from fit.launch import Launch
from fit.memory.breakdown import DeviceMemory
from fit.quantities import exact_size
from gguf_tools.errors import InputError
from runtime.presets.preset import FORMAT, Preset
from runtime.rigs.rigfile import rig_to_table

_HEADER = """\
# A rigfit preset, for `rigfit run`, `serve` and `bench`. A launch uses [placement] and [settings] as they stand;
# --replan starts again from [request]. After an edit, `rigfit preset show` says whether it still fits.
"""
_STORED_AS = {"n_parallel": "sequences"}
_SIZES = ("moe_cache", "margin", "cache_ram", "prompt_cache")
_ALWAYS_SHOWN = ("goal", "cache_k", "cache_v", "batch", "ubatch", "flash_attention", "load_mode", "prompt_cache")


def preset_bytes(preset: Preset) -> bytes:
    model = preset.model
    table = {
        "format": FORMAT,
        "extra_flags": list(preset.launch.extra_args),
        "model": {
            "source": model.source,
            **({} if model.path == model.source else {"path": model.path}),
            "name": model.name.encode(errors="replace").decode(),
            "architecture": model.architecture,
            "size": exact_size(model.size),
            "fingerprint": model.fingerprint,
        },
        "sampling": dict(preset.sampling),
        "request": _fields(preset.request),
        "placement": _placement(preset.launch),
        "settings": _fields(preset.launch.settings),
        "rig": rig_to_table(preset.rig),
        "outcome": _outcome(preset),
    }
    try:
        return (_HEADER + tomli_w.dumps(table, indent=2)).encode()
    except UnicodeEncodeError:
        raise InputError("A preset cannot hold a path or flag that is not UTF-8. Rename the file.") from None


def _fields(values: Any) -> dict[str, object]:
    """Leave out what is unset, and most of what is at its default, so that the choices stand out."""
    table: dict[str, object] = {}
    for field in dataclasses.fields(values):
        value = getattr(values, field.name)
        if value is None or (value == field.default and field.name not in _ALWAYS_SHOWN):
            continue
        if dataclasses.is_dataclass(value):
            value = _fields(value)
        table[_STORED_AS.get(field.name, field.name)] = exact_size(value) if field.name in _SIZES else value
    return table


def _placement(launch: Launch) -> Mapping[str, object]:
    placement = launch.placement
    return {
        "host_layers": placement.layer_devices.count(HOST),
        "devices": placement.devices,
        "layers": placement.tensor_split,
        "rules": [f"{rule.pattern}={rule.device}" for rule in placement.rules],
    }


def _outcome(preset: Preset) -> Mapping[str, object]:
    outcome, speed = preset.outcome, preset.outcome.speed

    def rates(likely: float, bounds: tuple[float, float]) -> list[float]:
        return [float(f"{rate:.4g}") for rate in (bounds[0], likely, bounds[1])]

    return {
        "verified": outcome.verified,
        "conversations_in_ram": outcome.conversations_in_ram,
        "depth": speed.depth,
        "decode_tps": rates(speed.decode_tps, speed.decode_range),
        "prefill_tps": rates(speed.prefill_tps, speed.prefill_range),
        "bottleneck": speed.bottleneck,
        "engines": dict(preset.engines),
        "devices": [_device(use) for use in outcome.devices],
    }


def _device(use: DeviceMemory) -> Mapping[str, object]:
    parts = ("free", "weights", "cache", "compute", "allowance", *["paged"] * bool(use.paged_bytes))
    return {
        "name": use.name,
        "description": use.description,
        **{part: exact_size(getattr(use, f"{part}_bytes")) for part in parts},
        **({"other": {cost.name: exact_size(cost.size) for cost in use.extras}} if use.extras else {}),
    }
