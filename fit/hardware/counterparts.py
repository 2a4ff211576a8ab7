"""Described or stored cards as a machine's own: `--gpu P40` runs on the P40, whatever its number."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fit.codes import Code
from fit.findings import warning
from fit.hardware.devices import device_listing, with_only
from fit.hardware.names import is_same_model
from fit.hardware.rig import Gpu, Rig
from gguf_tools.errors import DoesNotFitError


def _is_same_unit(named: Gpu, present: Gpu) -> bool:
    return named.uuid is not None and named.uuid == present.uuid


def _is_same_kind(named: Gpu, present: Gpu) -> bool:
    """A card that is known to be another unit counts only if it has taken the first one's place."""
    if named.uuid and present.uuid and named.name != present.name:
        return False
    return is_same_model(named.card.name, present.card.name)


def _is_unlisted(named: Gpu, present: Gpu) -> bool:
    """A card that is not in the catalogue goes by whatever the user or the driver calls it."""
    return not (named.card.known and present.card.known) and named.card.unified == present.card.unified


def _likeness(named: Gpu, present: Gpu) -> tuple[bool, ...]:
    return present.card.name == named.card.name, present.backend is named.backend, present.name == named.name


def counterparts(wanted: Sequence[Gpu], machine: Rig, *, unlisted: bool = False) -> dict[str, Gpu]:
    """Return a different card of the machine for each local card that has one, by the wanted card's name.

    The surer ways of telling go first, for all cards. With `unlisted`, an unknown name may stand for any card.
    """
    unclaimed = [gpu for gpu in machine.every_gpu if not gpu.remote]
    pairs: dict[str, Gpu] = {}
    ways = (_is_same_unit, _is_same_kind, _is_unlisted) if unlisted else (_is_same_unit, _is_same_kind)
    for matches in ways:
        for named in wanted:
            candidates = [present for present in unclaimed if matches(named, present)]
            if named.remote or named.name in pairs or not candidates:
                continue
            pairs[named.name] = present = max(candidates, key=partial(_likeness, named))
            one_card = present.same_as or present.name
            unclaimed = [gpu for gpu in unclaimed if one_card not in (gpu.name, gpu.same_as)]
    return pairs


def _identified(named: Gpu, present: Gpu) -> Gpu:
    return replace(
        named, name=present.name, uuid=present.uuid, pci_address=present.pci_address, same_as=present.same_as
    )


def has_cards(machine: Rig, described: Rig) -> bool:
    """Return whether the machine has a card of each kind that is described."""
    pairs = counterparts(described.gpus, machine)
    return all(gpu.remote or gpu.name in pairs for gpu in described.gpus)


def with_names_on(machine: Rig, described: Rig) -> Rig:
    """Return the described rig, with each card under the name that the machine's engine has for it.

    Raises DoesNotFitError for a card that the machine lacks, since another would run in its place.
    """
    pairs = counterparts(described.gpus, machine, unlisted=True)
    findings = [finding for finding in described.findings if finding.code != Code.DEVICE_NAME_ASSUMED]
    gpus = []
    for named in described.gpus:
        present = named if named.remote else pairs.get(named.name)
        if present is None:
            raise DoesNotFitError(
                f"The rig has a {named.card.name} that is not here: llama.cpp sees {device_listing(machine)}. "
                "Leave out --gpu and --rig to plan for this machine."
            )
        if not is_same_model(named.card.name, present.card.name):
            message = f"The {named.card.name} that you described is taken to be {present.name}, a {present.card.name}."
            findings.append(warning(Code.CARD_SUBSTITUTED, message, "Choose cards by their numbers with --device."))
        gpus.append(_identified(named, present))
    here = replace(described, gpus=machine.every_gpu, left_out=(), env=machine.env, findings=tuple(findings))
    return with_only(here, gpus)


def within_free_memory(machine: Rig, described: Rig) -> Rig:
    """Return a rig that has the machine's names, with no more memory on a card than is free there."""
    gpus = tuple(
        gpu if gpu.remote else replace(gpu, free_bytes=min(gpu.free_bytes, machine.gpu(gpu.name).free_bytes))
        for gpu in described.gpus
    )
    return replace(described, gpus=gpus)
