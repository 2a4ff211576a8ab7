"""The rig to plan for: options override a rig file, which overrides detection."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fit.hardware.gpu_spec import (
    Description,
    adjusted,
    backend_findings,
    describe_cards,
    pinned_order,
    rig_from,
    within_pool,
)
from fit.hardware.rig import Rig
from fit.hardware.rpc import parse_endpoint
from fit.quantities import parse_bandwidth, parse_size
from runtime.rigs.calibration import stored_calibration


def resolve_rig(
    *,
    gpus: Sequence[str] = (),
    ram: str | None = None,
    ram_bandwidth: str | None = None,
    rig_file: str | None = None,
    rpc: Sequence[str] = (),
    llama_server: str | None = None,
) -> Rig:
    """Detection, rig files and RPC are imported only when needed: a described rig must cost no time."""
    endpoints = [parse_endpoint(part, "--rpc") for text in rpc for part in text.split(",")]
    description = _describe(gpus, ram, ram_bandwidth, rig_file)
    cards_described = bool(gpus) or rig_file is not None
    if cards_described and description.sizes_host:
        rig = rig_from(description)
    else:
        from runtime.rigs.detect.machine import detect_rig

        found = detect_rig(llama_server, not cards_described, description.host.get("bandwidth_gbs"))
        host = adjusted(found.host, description.host)
        cards = within_pool(description.gpus if cards_described else found.gpus, host)
        rig = replace(found, gpus=cards, host=host, findings=description.findings + found.findings)
    if cards_described:
        rig = replace(rig, env=pinned_order(rig.gpus), findings=(*rig.findings, *backend_findings(rig.gpus)))
    if endpoints:
        from runtime.rigs.rpc import with_workers

        rig = with_workers(rig, endpoints)
    return replace(rig, calibration=stored_calibration(rig))


def _describe(gpus: Sequence[str], ram: str | None, ram_bandwidth: str | None, rig_file: str | None) -> Description:
    description = Description()
    if rig_file is not None:
        from runtime.rigs.rigfile import read_rig_file

        description = read_rig_file(Path(rig_file))
    host = dict(description.host)
    if ram is not None:
        host["ram_bytes"] = parse_size(ram, "--ram")
    if ram_bandwidth is not None:
        host["bandwidth_gbs"] = parse_bandwidth(ram_bandwidth, "--ram-bandwidth")
    if gpus:
        cards = describe_cards(gpus, host.get("ram_bytes"))
        remote = tuple(gpu for gpu in description.gpus if gpu.remote)
        description = replace(cards, gpus=cards.gpus + remote, own_host=cards.own_host or description.own_host)
    return replace(description, host=host)
