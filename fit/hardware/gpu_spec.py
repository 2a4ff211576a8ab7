"""A rig from a few words: `8xP40`, `256GiB`. What is not said is assumed, and the assumption is reported."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fit.codes import Code
from fit.findings import Finding, warning
from fit.hardware.catalogue import (
    CatalogueRow,
    guessed_card,
    idle_bytes,
    match_entry,
    suggestions,
    unknown_card,
    variants,
)
from fit.hardware.rig import Family, Gpu, Host, Rig
from fit.quantities import parse_size
from fit.units import GIB, show_size
from gguf_tools.errors import InputError

MAX_CARDS = 64
MISTYPED = 0.75  # a name this close to a listed one is a slip, not another card
DESKTOP_RAM = 192 * GIB  # more than this takes a board with more channels
DESKTOP_GBS, SERVER_GBS = 51.2, 76.8  # 2xDDR4-3200 and 4xDDR4-2400: on the slow side of what people own
_CORES_UP_TO_GBS = ((110, 8), (170, 16), (310, 32), (620, 48))
_COUNT_FIRST = r"([0-9]{1,6})\s*[x×*](?!tx?\b|\s*[0-9]{1,2}\b)\s*"  # not in "7900 XTX" or "3090x2"
_COUNT_LAST = r"(?:\s+|(?<=[0-9]))[x×]\s*([0-9]{1,6})"  # not in "RX 580"
_SPEC = re.compile(rf"(?i)(?:{_COUNT_FIRST})?([^:]+?)(?:{_COUNT_LAST})?\s*(?::(.*))?")


@dataclass(frozen=True)
class Description:
    """What has been said of a rig, by options or by a file."""

    gpus: tuple[Gpu, ...] = ()
    own_host: Host | None = None  # the CPU that one of the cards comes with
    host: Mapping[str, Any] = field(default_factory=dict)  # the fields of Host that were given
    findings: tuple[Finding, ...] = ()
    detected: bool = False

    @property
    def sizes_host(self) -> bool:
        return self.own_host is not None or "ram_bytes" in self.host


def guess_warning(name: str) -> Finding:
    message = f"{name} is not in the catalogue, so its speed is a guess."
    return warning(Code.UNKNOWN_CARD, message, "Give its bandwidth and tflops in a rig file.")


def unlisted_entry(name: str, total: int, capability: tuple[int, int] | None, *, deliberate: bool) -> CatalogueRow:
    """Return a card that the catalogue lacks, unless its name looks like a slip and nothing says that it is not."""
    if not deliberate and suggestions(name, MISTYPED):
        raise unknown_card(name)
    card = guessed_card(name, total, capability)
    return CatalogueRow(card, total // GIB, idle_bytes(card.family, total))


def _entry(name: str, free: int | None) -> CatalogueRow:
    if entry := match_entry(name, free or 0):
        return entry
    if free is None:
        raise unknown_card(name)
    return unlisted_entry(name, free, None, deliberate=False)


def doubts(name: str, entry: CatalogueRow, free: int | None, *, sized: bool = False) -> list[Finding]:
    card = entry.card
    if not card.known:
        return [guess_warning(name)]
    if free is not None and free > card.total_bytes and not card.unified:
        message = f"{show_size(free)} free is more than a {card.name} has ({show_size(card.total_bytes)})."
        return [warning(Code.FREE_ABOVE_TOTAL, message, "Give the free figure of `llama-server --list-devices`.")]
    others = [other.card.name for other in variants(name) if other.sold_gb != entry.sold_gb]
    if free is None and others and not sized:
        return [Finding(Code.CARD_SIZE_ASSUMED, f"Took {name} as the {card.name}. There is also the {others[0]}.")]
    return []


def backend_findings(gpus: Iterable[Gpu]) -> list[Finding]:
    """Warn of cards that are called CUDA0 only because nothing said which backend runs them."""
    others = [gpu for gpu in gpus if gpu.backend == "CUDA" and gpu.card.known and not gpu.card.compute_capability]
    if not others:
        return []
    message = f"The {others[0].card.name} is called {others[0].name} here, but its real backend is not CUDA."
    remedy = 'For the real names, plan on that machine, or set device = "ROCm" or "Vulkan" in a rig file.'
    return [warning(Code.DEVICE_NAME_ASSUMED, message, remedy)]


def _numbered(gpus: Iterable[Gpu]) -> tuple[Gpu, ...]:
    """Number the devices of each backend in order, as the engine does. Each comes named after its backend."""
    seen: Counter[str] = Counter()
    result = []
    for gpu in gpus:
        result.append(replace(gpu, name=f"{gpu.name}{seen[gpu.name]}"))
        seen[gpu.name] += 1
    return tuple(result)


def backend_of(family: Family) -> str:
    """Described cards are CUDA0, CUDA1..., but for a Mac, which has no other backend than Metal."""
    return "MTL" if family is Family.APPLE else "CUDA"


def describe_cards(specs: Sequence[str], ram: int | None = None) -> Description:
    """Read the values of `--gpu`. `ram` sizes a GPU that has no memory of its own."""
    if any(spec.strip().lower() == "none" for spec in specs):
        if len(specs) > 1:
            raise InputError("--gpu none cannot be combined with another --gpu.")
        return Description()
    gpus: list[Gpu] = []
    findings: list[Finding] = []
    host = None
    for spec in specs:
        match = _SPEC.fullmatch(spec.strip()) if len(spec) < 200 else None
        if match is None:
            raise InputError(f'--gpu: {spec[:60]!r} is not [Nx]NAME[:FREE], such as 8xP40 or "RTX 4090:23600MiB".')
        count, name = int(match[1] or match[3] or 1), match[2]
        if not 0 < count <= MAX_CARDS - len(gpus):
            raise InputError(f"--gpu: {spec!r}: a rig has 1 to {MAX_CARDS} cards. For no card, write --gpu none.")
        free = None if match[4] is None else parse_size(match[4], f"--gpu {name}")
        entry = _entry(name, free)
        gpus += [described_gpu(entry, free, ram)] * count
        findings += doubts(name, entry, free)
        host = host or own_host(entry, free)
    return Description(_numbered(gpus), host, findings=tuple(dict.fromkeys(findings)))


def described_gpu(entry: CatalogueRow, free: int | None, ram: int | None) -> Gpu:
    card = entry.card
    if free is None:
        free = entry.idle_bytes
        if card.family is Family.APPLE and ram is not None:  # a Mac's chip does not tell its memory
            card, free = replace(card, total_bytes=ram), idle_bytes(card.family, ram)
        elif card.unified and card.compute_capability and ram is not None:  # CUDA may use the whole pool
            free = min(ram, card.total_bytes)
    card = replace(card, total_bytes=max(card.total_bytes, free))
    return Gpu(backend_of(card.family), card, free, card.link_gbs)


def own_host(entry: CatalogueRow, free: int | None) -> Host | None:
    """Return the CPU that the GPU comes with. What is free of one pool is free for both."""
    if entry.host and entry.card.unified and free is not None:
        return replace(entry.host, ram_bytes=free)
    return entry.host


def _assumed_host(ram: int, bandwidth_gbs: float | None, cores: int | None) -> tuple[Host, tuple[Finding, ...]]:
    """Fill in a host of which little is known, from what machines of its size usually have."""
    server = ram > DESKTOP_RAM
    gbs = bandwidth_gbs or (SERVER_GBS if server else DESKTOP_GBS)
    usual = max(next((count for limit, count in _CORES_UP_TO_GBS if gbs <= limit), 64), 24 if server else 1)
    host = Host(ram, gbs, cores or usual)
    assumed = [f"RAM of {gbs:.0f} GB/s"] * (bandwidth_gbs is None) + [f"{usual} CPU cores"] * (cores is None)
    if not assumed:
        return host, ()
    options = ["--ram-bandwidth"] * (bandwidth_gbs is None) + ["--threads"] * (cores is None)
    remedy = f"Set {' and '.join(options)}, or use a rig file."
    return host, (Finding(Code.HOST_ASSUMED, f"Assumed {' and '.join(assumed)}.", remedy),)


def adjusted(host: Host, given: Mapping[str, Any]) -> Host:
    """Lay given figures over a host. More RAM than its nodes have is shared among them as theirs is."""
    result = replace(host, **given)
    in_nodes = sum(node.ram_bytes for node in result.nodes)
    if not 0 < in_nodes < result.ram_bytes:
        return result
    nodes = (replace(node, ram_bytes=node.ram_bytes * result.ram_bytes // in_nodes) for node in result.nodes)
    return replace(result, nodes=tuple(nodes))


def rig_from(description: Description) -> Rig:
    """Complete a description that sizes its host, without looking at this machine."""
    given, host, findings = description.host, description.own_host, description.findings
    cores_assumed = host is None and "cores" not in given
    if host is None:
        host, assumed = _assumed_host(given["ram_bytes"], given.get("bandwidth_gbs"), given.get("cores"))
        findings += assumed
    host = adjusted(host, given)
    gpus = within_pool(description.gpus, host)
    return Rig(gpus, host, description.detected, findings=findings, cores_assumed=cores_assumed)


def within_pool(gpus: Iterable[Gpu], host: Host) -> tuple[Gpu, ...]:
    """A GPU without memory of its own cannot have more than the host has."""
    return tuple(replace(g, free_bytes=min(g.free_bytes, host.ram_bytes)) if g.shares_ram else g for g in gpus)


def pinned_order(gpus: Iterable[Gpu]) -> tuple[tuple[str, str], ...]:
    """Return the variable that keeps CUDA0, CUDA1... on these very cards, whatever order the driver prefers."""
    uuids = {gpu.name: gpu.uuid for gpu in gpus if gpu.backend == "CUDA"}
    in_order = [uuids.get(f"CUDA{index}") or "" for index in range(len(uuids))]
    return (("CUDA_VISIBLE_DEVICES", ",".join(in_order)),) if in_order and all(in_order) else ()
