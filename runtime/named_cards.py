"""The cards that the user describes, as this machine's own: `--gpu P40` runs on the P40, whatever its number."""

from dataclasses import replace

from fit.codes import Code
from fit.findings import warning
from fit.hardware.rig import Gpu, Rig
from gguf_tools.errors import DoesNotFitError


def cards_here(described: Rig, now: Rig) -> Rig:
    """Return the described rig, with each card under the name that the engine has for it on this machine."""
    pairs = _pairs([gpu for gpu in described.gpus if not gpu.remote], now)
    gpus, findings = [], []
    for gpu in described.gpus:
        if gpu.remote:
            gpus.append(gpu)
            continue
        found = pairs.get(gpu.name)
        if found is None:
            seen = ", ".join(f"{other.name} ({other.card.name})" for other in now.gpus) or "no GPU"
            raise DoesNotFitError(
                f"The rig has a {gpu.card.name} that is not here: the engine sees {seen}. "
                "Leave out --gpu and --rig to plan for this machine."
            )
        if found.card.name != gpu.card.name:
            message = f"The {gpu.card.name} that you described is taken to be {found.name}, a {found.card.name}."
            findings.append(warning(Code.CARD_SUBSTITUTED, message, "Choose cards by their numbers with --device."))
        gpus.append(replace(gpu, name=found.name, uuid=found.uuid, pci_address=found.pci_address))
    return replace(described, gpus=tuple(gpus), env=now.env, findings=(*described.findings, *findings))


def _pairs(wanted: list[Gpu], now: Rig) -> dict[str, Gpu]:
    """Return a different card of `now` for each name. The surer ways of telling go first, for all cards."""
    unused = [gpu for gpu in now.gpus if not gpu.remote]
    pairs: dict[str, Gpu] = {}
    for same in (_same_unit, _same_kind_and_name, _same_kind, _unlisted):
        for gpu in wanted:
            found = next((other for other in unused if same(gpu, other)), None)
            if found and gpu.name not in pairs:
                pairs[gpu.name] = found
                unused.remove(found)
    return pairs


def _same_unit(gpu: Gpu, other: Gpu) -> bool:
    return gpu.uuid is not None and gpu.uuid == other.uuid


def _same_kind(gpu: Gpu, other: Gpu) -> bool:
    return gpu.card.name == other.card.name


def _same_kind_and_name(gpu: Gpu, other: Gpu) -> bool:
    return _same_kind(gpu, other) and gpu.name == other.name


def _unlisted(gpu: Gpu, other: Gpu) -> bool:
    """A card that is not in the catalogue goes by whatever the user or the driver calls it."""
    return not (gpu.card.known and other.card.known)
