"""NVIDIA's cards as the driver reports them. A call that fails loses one fact, not the card."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_CORE_CLOCK, _MEMORY_CLOCK = 1, 2  # nvml.h, nvmlClockType_t
_PEER_READ, _PEER_OK = 0, 0  # nvmlGpuP2PCapsIndex_t, nvmlGpuP2PStatus_t
_NVLINKS = 18  # NVML_NVLINK_MAX_LINKS


@dataclass(frozen=True)
class NvidiaCard:
    name: str
    uuid: str | None = None
    pci_address: str | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None  # before the engine's CUDA context is made
    capability: tuple[int, int] | None = None
    pcie: tuple[int, int] | None = None  # generation and lanes, as they are under load
    display: bool = False
    ecc: bool | None = None
    bandwidth_gbs: float | None = None
    tflops: float | None = None
    nvlink: bool = False
    peer_access: bool | None = None  # to every other card; None if there is none, or the driver does not say


def pci_address(text: str) -> str:
    """Return the engine's spelling, 0000:c1:00.0. NVML has eight digits for the domain, and capitals."""
    domain, _, rest = text.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}" if ":" in rest else f"0000:{text.lower()}"


def _text(value: str | bytes | None) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _link(ask: Callable[..., Any]) -> tuple[int, int] | None:
    # An idle link drops to generation 1, so take the most that card and slot allow. Its width is the slot's.
    generation = ask("MaxPcieLinkGeneration") or ask("CurrPcieLinkGeneration")
    lanes = ask("CurrPcieLinkWidth") or ask("MaxPcieLinkWidth")
    return (generation, lanes) if generation and lanes else None


def _call(nvml: Any, function: str, *arguments: object) -> Any:
    """Return None if it fails. Old bindings lack functions, and some WSL drivers raise UnicodeDecodeError."""
    try:
        return getattr(nvml, f"nvml{function}")(*arguments)
    except Exception:
        return None


def _peer_access(ask: Callable[..., Any], others: Sequence[object]) -> bool | None:
    statuses = [ask("P2PStatus", other, _PEER_READ) for other in others]
    if not statuses or None in statuses:
        return None
    return all(status == _PEER_OK for status in statuses)


def _read_card(nvml: Any, handle: object, others: Sequence[object]) -> NvidiaCard:
    def ask(question: str, *arguments: object) -> Any:
        return _call(nvml, f"DeviceGet{question}", handle, *arguments)

    memory, pci, ecc, capability = ask("MemoryInfo"), ask("PciInfo"), ask("EccMode"), ask("CudaComputeCapability")
    display = ask("DisplayActive")
    bits, memory_mhz = ask("MemoryBusWidth"), ask("MaxClockInfo", _MEMORY_CLOCK)
    cores, core_mhz = ask("NumGpuCores"), ask("MaxClockInfo", _CORE_CLOCK)
    return NvidiaCard(
        name=_text(ask("Name")) or "NVIDIA GPU",
        uuid=_text(ask("UUID")),
        pci_address=pci_address(bus) if (bus := _text(getattr(pci, "busId", None))) else None,
        total_bytes=memory.total if memory else None,
        free_bytes=memory.free if memory else None,
        capability=(capability[0], capability[1]) if capability else None,
        pcie=_link(ask),
        display=bool(ask("DisplayMode") if display is None else display),
        ecc=bool(ecc[0]) if ecc else None,
        bandwidth_gbs=round(bits / 8 * memory_mhz * 2 / 1000, 1) if bits and memory_mhz else None,  # double data rate
        tflops=round(cores * core_mhz * 2 / 1e6, 1) if cores and core_mhz else None,  # a multiply and an add
        nvlink=bool(others) and any(ask("NvLinkState", link) for link in range(_NVLINKS)),
        peer_access=_peer_access(ask, others),
    )


def read_nvidia_cards() -> tuple[NvidiaCard, ...]:
    """Return the cards in the driver's order, then any MIG slices that CUDA_VISIBLE_DEVICES names."""
    try:
        import pynvml as nvml

        nvml.nvmlInit()
    except Exception:  # no bindings, or no driver
        return ()
    handles = [_call(nvml, "DeviceGetHandleByIndex", index) for index in range(_call(nvml, "DeviceGetCount") or 0)]
    # A slice's memory is told only by its own handle.
    slices = [entry for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if entry.startswith("MIG-")]
    handles += [_call(nvml, "DeviceGetHandleByUUID", entry) for entry in slices]
    handles = [handle for handle in handles if handle is not None]  # None: it fell off the bus
    cards = tuple(_read_card(nvml, handle, handles[:at] + handles[at + 1 :]) for at, handle in enumerate(handles))
    _call(nvml, "Shutdown")
    return cards
