"""One list of GPUs from the engine's devices and NVML's cards. They are never joined by index."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fit.codes import Code
from fit.findings import Finding, warning
from fit.hardware.catalogue import C2C_GBS, family_of, guessed_card, idle_bytes, match_entry, pcie_gbs, with_bandwidth
from fit.hardware.gpu_spec import guess_warning
from fit.hardware.rig import Card, Gpu
from fit.units import MIB, show_size
from runtime.engine.listing import Listed
from runtime.rigs.detect.nvml import NvidiaCard, pci_address


def _card(name: str, total: int, nvidia: NvidiaCard | None) -> Card:
    capability = nvidia.capability if nvidia else None
    if entry := match_entry(name, total):
        card = replace(entry.card, total_bytes=total or entry.card.total_bytes)
        return replace(card, compute_capability=capability, family=family_of(capability)) if capability else card
    card = guessed_card(name, total, capability)
    return with_bandwidth(card, nvidia.bandwidth_gbs, nvidia.tflops) if nvidia else card


def _is_slice(card: NvidiaCard) -> bool:
    return (card.uuid or "").startswith("MIG-")


def bus_order(cards: Sequence[NvidiaCard]) -> list[NvidiaCard]:
    """Return the whole cards by PCI address. If one has none, the driver's order stands, which is normally the same."""
    whole = [card for card in cards if not _is_slice(card)]
    return sorted(whole, key=lambda card: card.pci_address or "") if all(c.pci_address for c in whole) else whole


def visible_cards(cards: Sequence[NvidiaCard], env: Mapping[str, str]) -> list[NvidiaCard]:
    """Return the cards as CUDA would number them. Its own "fastest first" is not published, so that part is a guess."""
    whole = bus_order(cards)
    if env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        whole.sort(key=lambda card: -_card(card.name, card.total_bytes or 0, card).fp32_tflops)
    if "CUDA_VISIBLE_DEVICES" not in env:
        return whole
    visible: list[NvidiaCard] = []
    for entry in map(str.strip, env["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal():
            named = whole[int(entry[:9]) :][:1]
        else:
            named = [card for card in cards if entry[4:] and (card.uuid or "").startswith(entry)]
        if len(named) != 1 or named[0] in visible:
            break  # CUDA stops at the first entry that is not valid
        visible += named
    return visible


def _partner(device: Listed, candidates: Sequence[NvidiaCard]) -> NvidiaCard | None:
    """Return the driver's card for a device. `--list-devices` has no addresses, so there it is the first namesake."""
    namesakes = [card for card in candidates if card.name == device.description]
    if not device.pci_address:
        return next(iter(namesakes), None)
    there = [card for card in candidates if card.pci_address == pci_address(device.pci_address)]
    return next(iter(there or [card for card in namesakes if card.pci_address is None]), None)


def _distinct(devices: Sequence[Listed]) -> list[Listed]:
    """Drop what the engine drops: a card seen again by a second backend, and an iGPU beside real cards."""
    kept: list[Listed] = []
    for device in devices:
        others = [other for other in kept if other.name.rstrip("0123456789") != device.name.rstrip("0123456789")]
        if not any(
            other.pci_address == device.pci_address
            if other.pci_address and device.pci_address
            else other.description == device.description
            for other in others
        ):
            kept.append(device)
    discrete = [d for d in kept if not d.integrated and not _card(d.description, d.total_bytes, None).unified]
    return discrete or kept


def _free_by_driver(card: Card, nvidia: NvidiaCard | None) -> int:
    """Return what the engine will see once it has its context. Without NVML's figure, that of an idle card."""
    context = card.total_bytes - idle_bytes(card.family, card.total_bytes)
    free = card.total_bytes if nvidia is None or nvidia.free_bytes is None else nvidia.free_bytes
    return max(0, min(free, card.total_bytes) - context)


def _gpu(name: str, card: Card, free: int, nvidia: NvidiaCard | None) -> Gpu:
    gpu = Gpu(name, card, free // MIB * MIB, card.link_gbs)
    if nvidia is None:
        return gpu
    # A superchip also has a PCIe link, of one lane, which carries no weights.
    slotted = nvidia.pcie is not None and not card.unified and card.link_gbs < C2C_GBS
    link = pcie_gbs(*nvidia.pcie) if slotted and nvidia.pcie else card.link_gbs
    gpu = replace(gpu, link_gbs=link, pcie=nvidia.pcie if slotted else None)
    return replace(gpu, uuid=nvidia.uuid, pci_address=nvidia.pci_address, display=nvidia.display, ecc=nvidia.ecc)


def _from_listed(device: Listed, nvidia: NvidiaCard | None, certain: bool) -> tuple[Gpu, list[Finding]]:
    card, free, findings = _card(device.description, device.total_bytes, nvidia), device.free_bytes, []
    card = replace(card, unified=card.unified or device.integrated)
    if free > card.total_bytes and not card.unified:
        free = _free_by_driver(card, nvidia)
        message = (
            f"The engine says that {device.name} has {show_size(device.free_bytes)} free of "
            f"{show_size(card.total_bytes)}, which cannot be. Planning with {show_size(free)}."
        )
        findings.append(warning(Code.FREE_ABOVE_TOTAL, message, "Update llama.cpp."))
    elif nvidia and nvidia.free_bytes is not None and not card.unified:
        free = min(free, nvidia.free_bytes if certain else _free_by_driver(card, nvidia))
    gpu = _gpu(device.name, card, free, nvidia)
    address = device.pci_address and pci_address(device.pci_address)
    return replace(gpu, pci_address=address or gpu.pci_address), findings


def _from_driver(visible: Sequence[NvidiaCard]) -> tuple[list[Gpu], list[Finding]]:
    gpus, findings = [], []
    for index, nvidia in enumerate(visible):
        card = _card(nvidia.name, nvidia.total_bytes or 0, nvidia)
        gpus.append(_gpu(f"CUDA{index}", card, _free_by_driver(card, nvidia), nvidia))
        if nvidia.free_bytes is None and not card.unified:
            message = f"The driver does not tell how much of CUDA{index} ({card.name}) is free. It is taken as idle."
            findings.append(warning(Code.FREE_UNKNOWN, message, "Describe it with --gpu NAME:FREE."))
    return gpus, findings


def join_cards(
    devices: Sequence[Listed], cards: Sequence[NvidiaCard], env: Mapping[str, str]
) -> tuple[list[Gpu], list[Finding], list[NvidiaCard]]:
    """Return the GPUs, doubts about them, and the visible cards that an engine with other GPUs leaves out."""
    visible = visible_cards(cards, env)
    if not devices:
        gpus, findings = _from_driver(visible)
        return gpus, findings + [guess_warning(gpu.card.name) for gpu in gpus if not gpu.card.known], []
    # Where the guess at CUDA's order picked other cards than CUDA did, the engine's addresses settle it.
    unclaimed = [*visible, *(card for card in cards if card not in visible)]
    gpus, findings = [], []
    for device in _distinct(devices):
        nvidia = _partner(device, unclaimed)
        unclaimed = [card for card in unclaimed if card is not nvidia]
        by_address = bool(device.pci_address and nvidia and nvidia.pci_address)
        certain = by_address or sum(card.name == device.description for card in cards) < 2
        sliced = any(map(_is_slice, visible)) and not (nvidia and _is_slice(nvidia))
        gpu, doubts = _from_listed(device, None if sliced else nvidia, certain)
        gpus.append(gpu)
        findings += doubts + [guess_warning(gpu.card.name)] * (not gpu.card.known)
    missed = [card for card in visible if card in unclaimed] if len(gpus) < len(visible) else []
    return gpus, findings, missed
