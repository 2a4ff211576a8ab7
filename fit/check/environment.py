"""What the variables of a launch script do: nothing, choose the cards, or something worth keeping."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fit.codes import Code
from fit.findings import Finding, warning
from fit.hardware.rig import Gpu, Rig
from fit.llamacpp.options import is_secret, known_options, negated_variable

VISIBLE, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
MANAGED_MEMORY = "GGML_CUDA_ENABLE_UNIFIED_MEMORY"
_BUILD_OPTION = "It is an option for CMake when building, not a variable."
_DEAD = {
    "GGML_CUDA_FORCE_MMQ": _BUILD_OPTION,
    "GGML_CUDA_FORCE_CUBLAS": _BUILD_OPTION,
    "GGML_CUDA_FA_ALL_QUANTS": _BUILD_OPTION,
    "GGML_CUDA_NO_PEER_COPY": _BUILD_OPTION,
    "GGML_CUDA_REGISTER_HOST": "Use --load-mode none to pin the weights.",
}
# The engine's names for which its source calls getenv, among those that start like the dead ones in old guides.
_ENGINE_NAME = re.compile(r"(LLAMA_(ARG|CUDA|CUBLAS|SET)|GGML_CUDA)(_|$)")
_LIVE = re.compile(
    r"GGML_CUDA_(ALLREDUCE|AR_\w+|CUBLAS_COMPUTE_TYPE|DEVICES|DISABLE_FUSION|DISABLE_GRAPHS|ENABLE_UNIFIED_MEMORY"
    r"|GRAPH_(CHUNK_SIZE|DEBUG|OPT)|MMQ_PREC|NO_PINNED|P2P|PDL|POOL_DEBUG)"
)
# What can bear on a server. A script's other variables are its own business, and may be private.
_WORTH_KEEPING = re.compile(r"(LD|DYLD|GGML|LLAMA|CUDA|HIP|HSA|ROCR|OMP|GOMP|KMP|MALLOC)_\w+")


def _option_variables() -> set[str]:
    return {name for option in known_options() for name in (option.variable, negated_variable(option))}


def _is_dead(name: str) -> bool:
    return bool(_ENGINE_NAME.match(name)) and not _LIVE.fullmatch(name) and name not in _option_variables()


def variable_findings(variables: Mapping[str, str], rig: Rig) -> Iterator[Finding]:
    for name in filter(_is_dead, variables):
        yield warning(
            Code.DEAD_VARIABLE, f"{name} does nothing: the current engine has no use for it.", _DEAD.get(name, "")
        )
    if variables.get(MANAGED_MEMORY, "0") != "0" and any(not gpu.card.unified for gpu in rig.gpus):
        message = f"With {MANAGED_MEMORY}, what overflows a card is paged through RAM: it loads, and then crawls."
        yield warning(Code.MANAGED_MEMORY, message, "Leave it out, and place the overflow with -ot.")


def kept_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those that a better command should still run under. Options' variables have become flags."""
    dropped = {VISIBLE, ORDER, MANAGED_MEMORY, *_option_variables()}
    return {
        name: value
        for name, value in variables.items()
        if _WORTH_KEEPING.fullmatch(name) and not (name in dropped or _is_dead(name) or is_secret(name))
    }


def visible_rig(rig: Rig, variables: Mapping[str, str]) -> Rig:
    """Return a described rig as the engine sees it under CUDA_VISIBLE_DEVICES: those cards, numbered in that order."""
    cards = [gpu for gpu in rig.gpus if gpu.name.startswith("CUDA")]
    if VISIBLE not in variables or not cards:
        return rig
    chosen: dict[int, Gpu] = {}
    entries = variables[VISIBLE].split(",")
    for entry in entries:
        index = _index(entry.strip(), cards)
        if index is None or index in chosen:
            break  # CUDA stops at the first entry that it cannot use
        chosen[index] = replace(cards[index], name=f"CUDA{len(chosen)}")
    findings = rig.findings
    if len(chosen) < max(len(cards), len(entries)):
        message = f"{VISIBLE}={variables[VISIBLE][:80]} leaves {len(chosen)} of this rig's {len(cards)} cards in sight."
        findings += (Finding(Code.CARDS_HIDDEN, message),)
    mask = ",".join(gpu.uuid or str(index) for index, gpu in chosen.items())
    env = dict(rig.env) | {name: variables[name] for name in (ORDER,) if name in variables} | {VISIBLE: mask}
    others = [gpu for gpu in rig.gpus if gpu not in cards]
    return replace(rig, gpus=(*chosen.values(), *others), env=tuple(env.items()), findings=findings)


def _index(entry: str, cards: list[Gpu]) -> int | None:
    if re.fullmatch("[0-9]{1,4}", entry):
        return int(entry) if int(entry) < len(cards) else None
    return next((at for at, gpu in enumerate(cards) if entry and (gpu.uuid or "").startswith(entry)), None)
