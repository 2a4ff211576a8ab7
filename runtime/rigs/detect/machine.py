"""This machine as a rig."""

import os
from collections.abc import Sequence
from dataclasses import replace

from fit.codes import Code
from fit.findings import Finding, warning
from fit.hardware.catalogue import C2C_GBS, match_entry
from fit.hardware.gpu_spec import pinned_order
from fit.hardware.rig import Gpu, Host, Rig
from fit.llamacpp.engine import MANAGED_MEMORY
from runtime.engine.install import unseen_card
from runtime.engine.listing import Listing, engine_listing, server_listing
from runtime.engine.llama_server import find_llama_server
from runtime.rigs.detect.bandwidth import ram_bandwidth_gbs
from runtime.rigs.detect.cards import bus_order, join_cards
from runtime.rigs.detect.host import detect_host, pci_node
from runtime.rigs.detect.nvml import NvidiaCard, read_nvidia_cards

# What else decides which card has which name. A launch must see what detection saw.
_ORDER_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GGML_VK_VISIBLE_DEVICES",
)


def _listings(llama_server: str | None) -> list[Listing]:
    """Ask a llama-server that was named. Else ask the engine, and if that has no GPU, the llama-server on PATH."""
    server = find_llama_server(llama_server)
    asked: list[Listing | None] = []
    if server and llama_server:
        asked.append(server_listing(server))
    if not asked or (asked[0] and asked[0].problem):
        asked.append(engine_listing())
    if server and not llama_server and not (asked[0] and asked[0].devices):
        asked.append(server_listing(server))
    return [listing for listing in asked if listing]


def _coherent_sizes(cards: Sequence[NvidiaCard]) -> list[int]:
    """Return the memory of each GPU that the kernel also lists as a NUMA node."""
    sizes = []
    for card in cards:
        entry = match_entry(card.name, card.total_bytes or 0)
        if entry is None or entry.card.link_gbs == C2C_GBS:  # one that is not listed may be a newer superchip
            sizes.append(card.total_bytes or (entry.card.total_bytes if entry else 0))
    return sizes


def _installed(gpu: Gpu, host: Host) -> Gpu:
    gpu = replace(gpu, numa_node=pci_node(gpu.pci_address) if host.nodes else None)
    if not gpu.card.unified:
        return gpu
    # CUDA's own figure leaves out the page cache, which the kernel gives back. Other drivers cap the GPU's share.
    free = host.ram_bytes if gpu.backend == "CUDA" else gpu.free_bytes
    return replace(gpu, free_bytes=min(free, host.ram_bytes, gpu.card.total_bytes))


def _order_by_bus(gpus: Sequence[Gpu], cards: Sequence[NvidiaCard]) -> tuple[tuple[str, str], ...]:
    """Pin the order without UUIDs, for a driver that does not give them all."""
    addresses = [card.pci_address for card in bus_order(cards)]
    wanted = [gpu.pci_address for gpu in gpus if gpu.backend == "CUDA"]
    sliced = len(addresses) < len(cards)
    if not wanted or sliced or None in addresses or not set(wanted) <= set(addresses):
        return ()
    indices = ",".join(str(addresses.index(address)) for address in wanted)
    return ("CUDA_DEVICE_ORDER", "PCI_BUS_ID"), ("CUDA_VISIBLE_DEVICES", indices)


def _variables(gpus: Sequence[Gpu], cards: Sequence[NvidiaCard]) -> tuple[dict[str, str], list[Finding]]:
    env = {name: os.environ[name] for name in _ORDER_VARIABLES if name in os.environ and gpus}
    env |= pinned_order(gpus) or _order_by_bus(gpus, cards)
    on_pcie = any(gpu.backend == "CUDA" and not gpu.card.unified and gpu.link_gbs < C2C_GBS for gpu in gpus)
    if os.environ.get(MANAGED_MEMORY, "0") == "0" or not on_pcie:
        return env, []
    message = f"{MANAGED_MEMORY} is set. On PCIe cards it turns a failed load into a very slow one, so it is set to 0."
    return env | {MANAGED_MEMORY: "0"}, [warning(Code.MANAGED_MEMORY, message, f"unset {MANAGED_MEMORY}")]


def detect_rig(llama_server: str | None = None, with_cards: bool = True, bandwidth_gbs: float | None = None) -> Rig:
    cards = read_nvidia_cards()
    host = detect_host(bandwidth_gbs or ram_bandwidth_gbs(), _coherent_sizes(cards))
    if not with_cards:
        return Rig((), host)
    listings = _listings(llama_server)
    gpus, findings, missed = join_cards(listings[-1].devices if listings else (), cards, os.environ)
    gpus = [_installed(gpu, host) for gpu in gpus]
    env, doubts = _variables(gpus, cards)
    capabilities = [card.capability for card in cards if card.capability]
    findings += [unseen_card(listings[-1].program, card.name, card.capability, capabilities) for card in missed]
    findings += [
        warning(
            Code.DEVICES_UNLISTED,
            f"{listing.program} could not list its devices: {listing.problem}",
            "Install it again, or describe the cards with --gpu.",
        )
        for listing in listings
        if listing.problem
    ]
    return Rig(tuple(gpus), host, True, tuple(env.items()), findings=tuple(dict.fromkeys(findings + doubts)))
