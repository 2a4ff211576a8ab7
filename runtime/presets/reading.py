"""From a preset's TOML to a Preset. The file may come from anyone, so nothing in it is taken on trust."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fit.hardware.rig import HOST
from fit.launch import Launch, NumaPolicy, Settings
from fit.llamacpp.patterns import portable_pattern
from fit.memory.breakdown import DeviceMemory, ExtraMemory
from fit.placement import Placement, Rule
from fit.request import Request
from fit.speed.prediction import Speed
from gguf_tools.errors import InputError
from runtime.presets.flags import check_extra_flags, check_sampling
from runtime.presets.preset import FORMAT, ModelIdentity, Outcome, Preset, anchored, anchored_request, is_path
from runtime.presets.schema import OutcomeTable, PlacementTable, PresetFile, SettingsTable
from runtime.rigs.rigfile import rig_from_table
from runtime.userfile import Source, require_format, validate


def preset_from_table(table: dict[str, Any], origin: Source, path: Path) -> Preset:
    require_format(table, origin, FORMAT)
    if "model" not in map(str.lower, table):
        raise InputError(f"{path} is not a preset: it has no [model]. `rigfit plan MODEL --save NAME` makes one.")
    file = validate(PresetFile, table, origin)
    rig, source = rig_from_table(file.rig, origin.inside("rig")), anchored(file.model.source, path.parent)
    cards = [gpu.name for gpu in rig.gpus]
    with _at(origin, "extra_flags"):
        extra_flags = check_extra_flags(file.extra_flags, "extra_flags")
    with _at(origin, "sampling"):
        sampling = check_sampling(file.sampling.model_dump(exclude_none=True))
    model = file.model
    return Preset(
        name=path.stem,
        model=ModelIdentity(
            source,
            source if is_path(source) else model.path or source,
            model.name or source,
            model.architecture,
            model.size,
            model.fingerprint,
        ),
        rig=rig,
        request=anchored_request(Request(**dict(file.request)), path.parent),
        launch=Launch(_placement(file.placement, cards, origin), _settings(file.settings, cards, origin), extra_flags),
        outcome=_outcome(file.outcome),
        engines=file.outcome.engines,
        sampling=sampling,
        path=path,
    )


@contextlib.contextmanager
def _at(origin: Source, *location: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise origin.error(location, str(error)) from None


def _device(name: str, among: list[str]) -> str:
    known = {device.lower(): device for device in among} | ({"cpu": HOST} if HOST in among else {})
    if name.strip().lower() not in known:
        raise InputError(f"{name[:60]} is not one of {', '.join(among) or 'the cards in [rig], which has none'}.")
    return known[name.strip().lower()]


def _placement(table: PlacementTable, cards: list[str], origin: Source) -> Placement:
    with _at(origin, "placement", "devices"):
        devices = [_device(name, cards) for name in table.devices]
        if len(set(devices)) != len(devices) or len(devices) != len(table.layers):
            raise InputError("`devices` names each card once, and `layers` has a count for each.")
    counts = zip((HOST, *devices), (table.host_layers, *table.layers), strict=True)
    layer_devices = tuple(device for device, count in counts for _ in range(count))
    if not layer_devices:
        raise origin.error(("placement",), "no layers are placed.")
    with _at(origin, "placement", "rules"):
        return Placement(tuple(devices), layer_devices, tuple(_rule(text, [HOST, *devices]) for text in table.rules))


def _rule(text: str, devices: list[str]) -> Rule:
    pattern, _, device = text.partition("=")
    if not pattern or not device or "," in text:  # where llama-server splits the value of -ot
        raise InputError(f"{text[:80]!r} is not one PATTERN=DEVICE, without commas.")
    return Rule(portable_pattern(pattern), _device(device, devices))


def _settings(table: SettingsTable, cards: list[str], origin: Source) -> Settings:
    values: dict[str, Any] = dict(table) | {"numa": NumaPolicy(**dict(table.numa))}
    for key in ("draft_device", "projector_device"):
        with _at(origin, "settings", key):
            values[key] = values[key] and _device(values[key], [HOST, *cards])
    if table.context < table.n_parallel:
        raise origin.error(("settings", "context"), "this is for all sequences together, and is too small for them.")
    return Settings(**values)


def _outcome(table: OutcomeTable) -> Outcome:
    devices = tuple(
        DeviceMemory(
            *(use.name, use.description, use.free, use.weights, use.cache, use.compute, use.allowance),
            extras=tuple(ExtraMemory(name, size) for name, size in use.other.items()),
            paged_bytes=use.paged,
        )
        for use in table.devices
    )
    decode, prefill = table.decode_tps, table.prefill_tps
    speed = Speed(decode[1], prefill[1], decode[::2], prefill[::2], table.depth, table.bottleneck)
    return Outcome(devices, speed, table.verified, table.conversations_in_ram)
