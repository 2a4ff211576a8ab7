"""Which of a rig's cards a plan uses, and under which of the engine's names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fit.codes import Code
from fit.hardware.backends import backend_word
from fit.hardware.names import read_name
from fit.hardware.rig import Backend, Gpu, Rig
from gguf_tools.errors import InputError


def pinned_order(gpus: Iterable[Gpu]) -> tuple[tuple[str, str], ...]:
    """Return the variable that keeps CUDA0, CUDA1... on these very cards, whatever order the driver prefers."""
    uuids = {gpu.name: gpu.uuid for gpu in gpus if gpu.backend is Backend.CUDA}
    in_order = [uuids.get(f"CUDA{index}") or "" for index in range(len(uuids))]
    if not in_order or not all(in_order):
        return ()
    return (("CUDA_VISIBLE_DEVICES", ",".join(in_order)),)


def _listing(rig: Rig) -> str:
    return ", ".join(f"{gpu.name} ({gpu.card.name})" for gpu in rig.every_gpu) or "no GPU"


def _with_only(rig: Rig, kept: Sequence[Gpu]) -> Rig:
    """The others stay known, since the engine numbers its devices with them."""
    names = {gpu.name for gpu in kept}
    others = tuple(gpu for gpu in rig.every_gpu if gpu.name not in names)
    findings = tuple(finding for finding in rig.findings if finding.code != Code.INTEGRATED_LEFT_OUT)
    return replace(rig, gpus=tuple(kept), left_out=others, findings=findings)


def keep_devices(rig: Rig, values: Sequence[str]) -> Rig:
    """Return the rig with only the cards that `--device` names, in the rig's order and under the same names."""
    if not values:
        return rig
    typed = [name.strip() for value in values for name in value.split(",") if name.strip()]
    wanted = {name.lower() for name in typed}
    if wanted == {"none"}:
        return _with_only(rig, ())
    known = {gpu.name.lower() for gpu in rig.every_gpu}
    for name in typed or [""]:
        if name.lower() not in known:
            raise InputError(f"--device: there is no {name[:40]!r}. The rig has {_listing(rig)}.")
    kept = [gpu for gpu in rig.every_gpu if gpu.name.lower() in wanted]
    for gpu in kept:
        if gpu.same_as and gpu.same_as.lower() in wanted:
            raise InputError(f"--device: {gpu.same_as} and {gpu.name} are the same {gpu.card.name}. Name one of them.")
    return _with_only(rig, kept)


def keep_backend(rig: Rig, backend: Backend) -> Rig:
    """Return a detected rig with only the cards that the engine sees through this backend."""
    in_use = {gpu.name for gpu in rig.gpus}
    seen = [gpu for gpu in rig.every_gpu if gpu.backend is backend]
    if not seen:
        raise InputError(
            f"--backend {backend_word(backend)}: llama.cpp sees no such device here. It sees {_listing(rig)}. "
            "Name another build with --llama-server, or describe the cards with --gpu."
        )
    usual = [gpu for gpu in seen if gpu.name in in_use or gpu.same_as in in_use]
    return _with_only(rig, usual or seen)


def _is_kind_of(named: Gpu, present: Gpu) -> bool:
    if named.uuid and present.uuid:
        return named.uuid == present.uuid
    return read_name(named.card.name).key == read_name(present.card.name).key


def _counterpart(named: Gpu, unclaimed: Sequence[Gpu]) -> Gpu | None:
    """Return the machine's card of this kind: one with room, on the same backend and by the same name if any is."""

    def likeness(present: Gpu) -> tuple[bool, ...]:
        return (
            present.free_bytes >= named.free_bytes,
            present.backend is named.backend,
            present.card.name == named.card.name,
            present.name == named.name,
        )

    return max((gpu for gpu in unclaimed if _is_kind_of(named, gpu)), key=likeness, default=None)


def as_installed(described: Rig, machine: Rig) -> Rig:
    """Return the described rig with each card as the machine names it, and with no more memory than it has there.

    Raises InputError for a card that the machine lacks.
    """
    unclaimed = list(machine.every_gpu)
    gpus = []
    for named in described.gpus:
        if named.remote:
            gpus.append(named)
            continue
        present = _counterpart(named, unclaimed)
        if present is None:
            raise InputError(
                f"The rig has a {named.card.name} as {named.name}, which this machine lacks: llama.cpp sees "
                f"{_listing(machine)}. Leave out --gpu and --rig, and choose among these with --device."
            )
        one_card = present.same_as or present.name
        unclaimed = [gpu for gpu in unclaimed if one_card not in (gpu.name, gpu.same_as)]
        gpus.append(replace(present, free_bytes=min(present.free_bytes, named.free_bytes)))
    settled = (Code.DEVICE_NAME_ASSUMED, Code.ECC_ASSUMED, Code.METAL_SHARE_ASSUMED)
    findings = tuple(finding for finding in described.findings if finding.code not in settled)
    return _with_only(replace(described, gpus=machine.every_gpu, left_out=(), env=machine.env, findings=findings), gpus)
