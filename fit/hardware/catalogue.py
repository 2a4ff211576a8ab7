"""The GPUs that rigfit knows, found by whatever name people and drivers give them."""

import csv
import difflib
import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from fit.hardware.rig import Card, Family, Host
from fit.units import GIB, MIB
from gguf_tools.errors import InputError

C2C_GBS = 450.0  # NVLink-C2C is 900 GB/s, both ways together
USABLE_SHARE = 0.94  # of memory as sold, for a size that the catalogue lacks: ECC and the system take up to 6%
_LANE_GBS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}

# What the driver's context takes from an idle card. Published logs show 148 MiB on a P40, 256 on a P100,
# 262 to 344 on an RTX 3090 and 472 on an RTX 4090; the rest are cautious guesses.
_CONTEXT_MIB = {Family.PASCAL: 180, Family.PASCAL_FP16: 280, Family.TURING: 260, Family.AMPERE: 350, Family.ADA: 480}
_OTHER_CONTEXT_MIB = 620
_SMALL_CONTEXT_SHARE = 0.04  # the context grows with the chip: an 8 GB RTX 4070 Laptop loses 230 MiB in all

_FAMILIES = (
    ((10, 0), Family.BLACKWELL),
    ((9, 0), Family.HOPPER),
    ((8, 9), Family.ADA),
    ((8, 0), Family.AMPERE),
    ((7, 5), Family.TURING),
    ((7, 0), Family.VOLTA),
    ((6, 1), Family.PASCAL),
    ((6, 0), Family.PASCAL_FP16),
    ((0, 0), Family.PASCAL),
)
_NOISE = re.compile(
    r"nvidia|geforce|tesla|quadro|radeon|instinct|graphics|generation|edition|workstation|blackwell|"
    r"\b(?:amd|intel|apple|gpu|oem|lhr|fe|oc|founders|with max q design)\b|\b(?:rtx|gtx|rx)|\bhbm\d?e?\b"
)
_SIZE = re.compile(r"\b(\d{1,3}) ?g(?:i?b)?\b")
_FORM = re.compile(r"\b(pcie|sxm|nvl)\d?\b")


@dataclass(frozen=True)
class CatalogueRow:
    card: Card
    sold_gb: int
    idle_bytes: int  # free on an idle card, as `llama-server --list-devices` shows it
    host: Host | None = None  # for a GPU that comes with its CPU


@dataclass(frozen=True)
class _Name:
    key: str
    gb: int | None
    form: str | None


def pcie_gbs(generation: int, lanes: int) -> float:
    return round(_LANE_GBS[min(max(generation, 1), max(_LANE_GBS))] * lanes, 2)


def slot_name(generation: int, lanes: int) -> str:
    return f"PCIe {generation}.0 x{lanes}"


def family_of(capability: tuple[int, int]) -> Family:
    return next(family for least, family in _FAMILIES if capability >= least)


def idle_bytes(family: Family, total: int) -> int:
    """Return what a GPU can use of `total` when nothing else runs on it."""
    if family is Family.APPLE:  # Metal's recommendedMaxWorkingSetSize
        return int(total * (0.75 if total > 36 * GIB else 0.66)) // MIB * MIB
    context = min(_CONTEXT_MIB.get(family, _OTHER_CONTEXT_MIB) * MIB, int(total * _SMALL_CONTEXT_SHARE))
    return (total - context) // MIB * MIB


def _read_name(name: str) -> _Name:
    text = re.sub(r"[^a-z0-9]+", " ", re.sub(r"\([^()]*\)", " ", name[:200].lower()))
    text = re.sub(r"\b(mobile|notebook)\b", "laptop", text)
    size, form = _SIZE.search(text), _FORM.search(text)
    key = _NOISE.sub("", _FORM.sub("", _SIZE.sub("", text))).replace(" ", "")
    # NVIDIA names the 96 GB GH200 after the 120 or 480 GB of its CPU.
    gb = int(size[1]) if size and not (key == "gh200" and int(size[1]) in (120, 240, 480)) else None
    return _Name(key, gb, form[1] if form else None)


def _read_row(row: dict[str, str]) -> CatalogueRow:
    family, total, bandwidth = Family(row["family"]), int(row["total_mib"]) * MIB, float(row["gbs"])
    major, _, minor = row["capability"].partition(".")
    link = {"c2c": C2C_GBS, "shared": bandwidth}.get(row["link"]) or pcie_gbs(*map(int, row["link"].split("x")))
    capability = (int(major), int(minor)) if major else None
    card = Card(row["name"], family, total, bandwidth, float(row["tflops"]), link, capability, row["link"] == "shared")
    if "x" in row["link"]:
        generation, lanes = row["link"].split("x")
        card = replace(card, pcie=(int(generation), int(lanes)))
    idle = int(row["free_mib"]) * MIB if row["free_mib"] else idle_bytes(family, total)
    host = None
    if row["host"]:
        ram_gb, ram_gbs, cores = map(int, row["host"].split("/"))
        whole_pool = card.unified and capability is not None  # CUDA may use all RAM; other drivers cap the GPU
        host = Host(idle if whole_pool else int(ram_gb * 1024 * USABLE_SHARE) * MIB, ram_gbs, cores)
    return CatalogueRow(card, int(row["gb"]), idle, host)


@functools.cache
def _index() -> dict[str, list[CatalogueRow]]:
    lines = Path(__file__).with_name("cards.csv").read_text(encoding="utf-8").splitlines()
    index: dict[str, list[CatalogueRow]] = {}
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        entry = _read_row(row)
        for key in filter(None, (_read_name(row["name"]).key, *row["aliases"].split("|"))):
            index.setdefault(key, []).append(entry)
    return index


def _resized(entry: CatalogueRow, gb: int) -> CatalogueRow:
    """Return the same chip with other memory: a modified card, or another build of a Mac."""
    card, scale = entry.card, gb / entry.sold_gb
    total = int(card.total_bytes * scale) // MIB * MIB
    idle = idle_bytes(card.family, total)
    if card.unified and card.family is not Family.APPLE:
        idle = int(entry.idle_bytes * scale) // MIB * MIB
    host = entry.host
    if host and card.unified:
        host = replace(host, ram_bytes=max(idle, int(host.ram_bytes * scale) // MIB * MIB))
    name = f"{re.sub(r' [0-9]+GB', '', card.name)} {gb}GB"
    return CatalogueRow(replace(card, name=name, total_bytes=total), gb, idle, host)


def variants(name: str) -> list[CatalogueRow]:
    """Return the cards that a name may mean, the likeliest first."""
    wanted = _read_name(name)
    found = _index().get(wanted.key, [])
    sized = [entry for entry in found if entry.sold_gb == wanted.gb] or found
    found = [entry for entry in sized if _read_name(entry.card.name).form in (None, wanted.form)] if wanted.form else []
    found = found or sized
    if not found or not wanted.gb:
        return found
    return [found[0] if found[0].sold_gb == wanted.gb else _resized(found[0], wanted.gb)]


def match_entry(name: str, at_least: int = 0) -> CatalogueRow | None:
    """Return the card of this name. Of its sizes, take the first that can have `at_least` bytes."""
    found = variants(name)
    large_enough = (entry for entry in found if entry.sold_gb * GIB >= at_least)
    return next(large_enough, max(found, key=lambda entry: entry.sold_gb, default=None))


def suggestions(name: str, closeness: float = 0.6) -> list[str]:
    wanted = _read_name(name).key
    keys = difflib.get_close_matches(wanted, _index(), n=8, cutoff=closeness)
    # People swap neighbouring digits, which difflib takes for a large change.
    swapped = [key for key in _index() if sorted(key) == sorted(wanted)]
    ranked = sorted(swapped + keys, key=lambda key: (key not in swapped, len(key) != len(wanted)))
    return list(dict.fromkeys(_index()[key][0].card.name for key in ranked))[:4]


def unknown_card(name: str) -> InputError:
    close = suggestions(name)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return InputError(f"Unknown GPU {name[:60]!r}.{hint} For another card, give its figures in a rig file (--rig).")


def find_card(name: str) -> Card:
    entry = match_entry(name)
    if entry is None:
        raise unknown_card(name)
    return entry.card


def guessed_card(name: str, total: int, capability: tuple[int, int] | None = None) -> Card:
    """Return a card that is not listed, with the speed of a modest one."""
    family = family_of(capability) if capability else Family.OTHER
    if not capability and re.search(r"amd|radeon|instinct|apple", name, re.IGNORECASE):
        family = Family.APPLE if "apple" in name.lower() else Family.AMD
    return Card(name, family, total, 300.0, 10.0, pcie_gbs(3, 16), capability, family is Family.APPLE, known=False)


def with_bandwidth(card: Card, bandwidth_gbs: float | None, tflops: float | None) -> Card:
    """Give a guessed card the figures that are known. Without `tflops`, compute is taken to grow with bandwidth."""
    gbs = bandwidth_gbs or card.bandwidth_gbs
    guess = max(0.1, round(card.fp32_tflops * gbs / card.bandwidth_gbs, 1))
    return replace(card, bandwidth_gbs=gbs, fp32_tflops=tflops or guess, known=bool(bandwidth_gbs and tflops))
