"""A rig as a TOML table. It holds figures and names only: the variables of a launch are derived, never read."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import Field

from fit.findings import Finding
from fit.hardware.catalogue import (
    CatalogueRow,
    family_of,
    guessed_card,
    match_entry,
    pcie_gbs,
    slot_name,
    unknown_card,
    with_bandwidth,
)
from fit.hardware.gpu_spec import (
    MAX_CARDS,
    Description,
    backend_of,
    described_gpu,
    doubts,
    own_host,
    pinned_order,
    rig_from,
    unlisted_entry,
)
from fit.hardware.rig import Card, Family, Gpu, NumaNode, Remote, Rig
from fit.hardware.rpc import LAN_GBS, parse_endpoint
from fit.quantities import exact_size, parse_bandwidth
from gguf_tools.atomic import write_atomically
from gguf_tools.errors import InputError
from runtime.userfile import Lowered, Size, Source, Table, read_by, read_toml, require_format, validate

FORMAT = 1


def _parse_link(text: str, what: str) -> float | tuple[int, int]:
    """Return GB/s, or a PCIe generation and its lanes."""
    if slot := re.fullmatch(r"(?:pcie)? ?(?:gen)? ?([1-9])(?:\.0)? ?[x×] ?(1|2|4|8|12|16|32)", text.strip().lower()):
        return int(slot[1]), int(slot[2])
    if network := re.fullmatch(r"([1-9][0-9]{0,3}(?:\.5)?) ?(?:gbit(?:/s)?|gbe)", text.strip().lower()):
        return float(network[1]) / 8
    if re.search(r"Gb(ps|/s)", text):
        raise InputError(f'{what}: {text!r} is ambiguous: write bits as "10 Gbit", or bytes as "1.25 GB/s".')
    return parse_bandwidth(text, what)


def _parse_capability(text: str, what: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,2})[.,]([0-9])", text.strip()):
        return int(match[1]), int(match[2])
    raise InputError(f"{what}: {text[:20]!r} is not a compute capability, such as 6.1.")


_Rate = Annotated[float, read_by(parse_bandwidth)]
_Id = Annotated[int, Field(ge=0, lt=1024)]


class _Gpu(Table):
    name: str = Field(min_length=1, max_length=200)
    count: int = Field(1, ge=1, le=MAX_CARDS)
    device: str | None = Field(None, pattern=r"^[A-Za-z]{2,12}[0-9]{0,2}$")
    free: Size | None = None
    total: Size | None = None
    bandwidth: _Rate | None = None
    tflops: float | None = Field(None, gt=0, le=10_000)
    capability: Annotated[tuple[int, int], read_by(_parse_capability)] | None = None
    family: Annotated[Family, Lowered] | None = None
    unified: bool | None = None
    link: Annotated[float | tuple[int, int], read_by(_parse_link)] | None = None
    numa_node: _Id | None = None
    display: bool = False
    ecc: bool | None = None
    uuid: str | None = Field(None, pattern=r"^(?i:GPU|MIG)-[0-9A-Za-z-]{1,64}$")
    pci: Annotated[str, Lowered, Field(pattern=r"^[0-9a-f:.]{7,16}$")] | None = None
    rpc: Annotated[str, read_by(parse_endpoint)] | None = None
    latency_ms: float = Field(Remote.latency_s * 1000, ge=0, le=10_000)


class _Node(Table):
    id: _Id | None = None
    cores: int = Field(ge=0, le=4096)
    ram: Size
    socket: _Id | None = None


class _Host(Table):
    ram: Size | None = None
    bandwidth: _Rate | None = None
    cores: int | None = Field(default=None, ge=1, le=4096)
    numa_balancing: bool = False
    confined: bool = False
    memlock: Size | None = None
    disk_bandwidth: _Rate | None = None
    node: tuple[_Node, ...] = ()


class _Rig(Table):
    format: int = FORMAT
    detected: bool = False
    host: _Host = _Host()
    gpu: tuple[_Gpu, ...] = ()


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _entry(row: _Gpu) -> CatalogueRow:
    """Return the card of the catalogue or a guessed one, with the file's figures laid over it."""
    size = row.total if row.total is not None else row.free
    entry = match_entry(row.name, size or 0)
    if entry is None and size is None:
        raise InputError(f"{unknown_card(row.name)} Here, add total, bandwidth and tflops.")
    if entry is None:
        stated = any(figure is not None for figure in (row.total, row.bandwidth, row.rpc))
        entry = unlisted_entry(row.name, size or 0, row.capability, deliberate=stated)
        entry = replace(entry, card=with_bandwidth(entry.card, row.bandwidth, row.tflops))
    family = row.family or (family_of(row.capability) if row.capability else None)
    figures = _given(total_bytes=row.total, bandwidth_gbs=row.bandwidth, fp32_tflops=row.tflops, family=family)
    card = replace(entry.card, **figures, **_given(compute_capability=row.capability, unified=row.unified))
    idle = entry.idle_bytes * card.total_bytes // max(1, entry.card.total_bytes)
    return replace(entry, card=card, idle_bytes=idle)


def _gpu(row: _Gpu, entry: CatalogueRow, ram: int | None, before: list[Gpu]) -> Gpu:
    gpu = described_gpu(entry, row.free, ram)
    name, remote = _device_name(row.device or gpu.name), None
    if row.rpc:
        index = sum(bool(other.remote and other.remote.endpoint == row.rpc) for other in before)
        if index and not (before[-1].remote and before[-1].remote.endpoint == row.rpc):
            raise InputError(f"the devices of {row.rpc} must follow one another, in that worker's order.")
        name, remote = "RPC", Remote(row.rpc, index, row.latency_ms / 1000)
    elif name.startswith("RPC"):
        raise InputError('a remote device needs rpc = "HOST:PORT".')
    if not name[-1].isdigit():
        name += str(sum(other.backend == name for other in before))
    uuid = row.uuid and row.uuid[:4].upper() + row.uuid[4:].lower()
    if any(other.name == name or (uuid and other.uuid == uuid) for other in before):
        raise InputError(f"two cards have the name {name} or the same uuid. Give each its own [[gpu]].")
    given = row.link or (LAN_GBS if remote else gpu.link_gbs)
    link, pcie = (pcie_gbs(*given), given) if isinstance(given, tuple) else (given, None)
    return Gpu(name, gpu.card, gpu.free_bytes, link, uuid, row.pci, row.numa_node, row.display, row.ecc, remote, pcie)


def _device_name(text: str) -> str:
    backend = text.rstrip("0123456789")
    spelt = {name.lower(): name for name in ("CUDA", "ROCm", "Vulkan", "MTL", "SYCL", "RPC")}
    if backend.lower() in ("host", "cpu"):
        raise InputError(f"{text!r} is not a GPU's name, such as CUDA0 or Vulkan0.")
    return spelt.get(backend.lower(), backend) + text[len(backend) :]


def _described(table: dict[str, Any], source: Source) -> Description:
    require_format(table, source, FORMAT)
    rig = validate(_Rig, table, source)
    host = rig.host
    nodes = tuple(NumaNode(at if n.id is None else n.id, n.cores, n.ram, n.socket) for at, n in enumerate(host.node))
    if len({node.id for node in nodes}) < len(nodes):
        raise source.error(("host", "node"), "two nodes have the same id.")
    ram = host.ram if host.ram is not None or not nodes else sum(node.ram_bytes for node in nodes)
    gpus: list[Gpu] = []
    findings: list[Finding] = []
    own = None
    for at, row in enumerate(rig.gpu):
        try:
            entry = _entry(row)
            for _ in range(row.count):
                gpus.append(_gpu(row, entry, None if row.rpc else ram, gpus))
            if len(gpus) > MAX_CARDS:
                raise InputError(f"a rig has at most {MAX_CARDS} cards.")
        except InputError as error:
            raise source.error(("gpu", at, "name"), str(error)) from None
        findings += doubts(row.name, entry, row.free, sized=row.total is not None)
        own = own or (None if row.rpc else own_host(entry, row.free))
    figures = _given(
        ram_bytes=ram,
        bandwidth_gbs=host.bandwidth,
        cores=host.cores or sum(node.cores for node in nodes) or None,
        nodes=nodes or None,
        numa_balancing=host.numa_balancing or None,
        confined=host.confined or None,
        memlock_bytes=host.memlock,
        disk_gbs=host.disk_bandwidth,
    )
    return Description(tuple(gpus), own, figures, tuple(dict.fromkeys(findings)), rig.detected)


def read_rig_file(path: Path) -> Description:
    table, source = read_toml(path)
    if not table:
        raise InputError(f"{path} is empty. `rigfit rig --save FILE` writes a rig file to start from.")
    return replace(_described(table, source), detected=False)  # the machine may have changed since


def rig_from_table(table: dict[str, Any], where: Source | str) -> Rig:
    source = Source(where) if isinstance(where, str) else where
    description = _described(table, source)
    if not description.sizes_host:
        raise source.error(("host",), "the rig's host needs its ram.")
    return replace(rig_from(description), env=pinned_order(description.gpus))


def _card_table(card: Card) -> dict[str, Any]:
    """Return only what the name does not already say."""
    entry = match_entry(card.name, card.total_bytes)
    usual = entry.card if entry else guessed_card(card.name, card.total_bytes, card.compute_capability)
    usual = usual if entry else with_bandwidth(usual, card.bandwidth_gbs, None)
    stated = entry is None and card.known
    capability = card.compute_capability if not entry or card.compute_capability != usual.compute_capability else None
    return _given(
        total=exact_size(card.total_bytes) if not entry or card.total_bytes != usual.total_bytes else None,
        bandwidth=card.bandwidth_gbs if not entry or card.bandwidth_gbs != usual.bandwidth_gbs else None,
        tflops=card.fp32_tflops if stated or card.fp32_tflops != usual.fp32_tflops else None,
        capability=capability and f"{capability[0]}.{capability[1]}",
        family=card.family.value if card.family is not usual.family else None,
        unified=card.unified if card.unified != usual.unified else None,
    )


def rig_to_table(rig: Rig) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    gpus = []
    for gpu in rig.gpus:
        usual_name = f"{backend_of(gpu.card.family)}{seen[gpu.backend]}"
        seen[gpu.backend] += 1
        gpus.append(
            _given(
                name=gpu.card.name,
                device=None if gpu.remote or gpu.name == usual_name else gpu.name,
                free=exact_size(gpu.free_bytes),
                **_card_table(gpu.card),
                link=slot_name(*gpu.pcie) if gpu.pcie else gpu.link_gbs,
                numa_node=gpu.numa_node,
                display=gpu.display or None,
                ecc=gpu.ecc,
                uuid=gpu.uuid,
                pci=gpu.pci_address,
                rpc=gpu.remote and gpu.remote.endpoint,
                latency_ms=gpu.remote and round(gpu.remote.latency_s * 1000, 6),
            )
        )
    host = rig.host
    nodes = [_given(id=n.id, cores=n.cores, ram=exact_size(n.ram_bytes), socket=n.socket) for n in host.nodes]
    host_table = _given(
        ram=exact_size(host.ram_bytes),
        bandwidth=host.bandwidth_gbs,
        cores=host.cores,
        numa_balancing=host.numa_balancing or None,
        confined=host.confined or None,
        memlock=None if host.memlock_bytes is None else exact_size(host.memlock_bytes),
        disk_bandwidth=host.disk_gbs,
        node=nodes or None,
    )
    return _given(detected=rig.detected or None, host=host_table, gpu=gpus or None)


def save_rig(rig: Rig, path: Path, *, force: bool) -> None:
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises for the ~ of an unknown user)
    text = tomli_w.dumps({"format": FORMAT, **rig_to_table(replace(rig, detected=False))})
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'rig.toml'}.")
    try:
        write_atomically(path, text.encode(), overwrite=force)
    except FileExistsError:
        raise InputError(f"{path} already exists. Add --force to overwrite it.") from None
