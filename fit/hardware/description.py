"""A rig as options or a file describe it, and the rig that follows from that."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from fit.findings import Finding
from fit.hardware.catalogue import GUESSED_GBS, with_bandwidth
from fit.hardware.devices import pinned_order
from fit.hardware.host import HostFigures, assumed_host, with_figures
from fit.hardware.rig import Gpu, Host, Rig

MAX_CARDS = 64


@dataclass(frozen=True)
class Description:
    gpus: tuple[Gpu, ...] = ()
    own_host: Host | None = None  # the CPU that one of the cards comes with
    host: HostFigures = field(default_factory=HostFigures)
    findings: tuple[Finding, ...] = ()
    detected: bool = False
    left_out: tuple[Gpu, ...] = ()


def described_rig(description: Description) -> Rig | None:
    """Return the rig, or None if nothing says how much RAM it has."""
    given = description.host
    if description.own_host:
        return rig_on(description.own_host, description)
    if given.ram_bytes is None:
        return None
    host, assumed = assumed_host(given.ram_bytes, given)
    rig = rig_on(host, description)
    return replace(rig, findings=rig.findings + assumed, cores_assumed=given.cores is None)


def rig_on(host: Host, description: Description) -> Rig:
    """Return the described cards on this host, with any figures that the description has for it."""
    host = with_figures(host, description.host)
    return Rig(
        gpus=installed(description.gpus, host),
        host=host,
        detected=description.detected,
        env=pinned_order(description.gpus + description.left_out),
        findings=description.findings,
        left_out=installed(description.left_out, host),
    )


def installed(gpus: Iterable[Gpu], host: Host) -> tuple[Gpu, ...]:
    """Return the GPUs as they are on this host: one that shares its RAM has no more of it, and reads it no faster."""
    return tuple(_within_ram(gpu, host) if gpu.shares_ram else gpu for gpu in gpus)


def _within_ram(gpu: Gpu, host: Host) -> Gpu:
    card = gpu.card
    if not card.known and card.bandwidth_gbs == GUESSED_GBS:
        card = with_bandwidth(card, host.bandwidth_gbs, None)
    return replace(gpu, card=card, free_bytes=min(gpu.free_bytes, host.ram_bytes))
