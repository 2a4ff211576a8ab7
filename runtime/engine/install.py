"""Whether an engine build can use the cards, and how to make one that can."""

import functools
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fit.codes import Code
from fit.findings import Finding, warning
from fit.hardware.rig import Family, Gpu, Rig
from fit.job import Job
from fit.launch import Launch
from runtime.engine.bindings import TESTED_VERSIONS

if TYPE_CHECKING:
    from runtime.engine.listing import Listing

Capability = tuple[int, int]
PYTHON_ENGINE = "llama-cpp-python"
OLDEST_IN_CUDA_13 = (7, 5)  # ggml/src/ggml-cuda/CMakeLists.txt, which is also the source of the toolkits below
_BACKEND_OPTIONS = {"ROCm": "-DGGML_HIP=ON", "Vulkan": "-DGGML_VULKAN=ON", "MTL": "-DGGML_METAL=ON"}
_FAMILY_OPTIONS = {Family.AMD: "-DGGML_HIP=ON", Family.APPLE: "-DGGML_METAL=ON"}


def toolkit_needed(capabilities: Sequence[Capability]) -> str | None:
    """Return the CUDA toolkit that can compile for all of these cards, or None if any current one can."""
    if not capabilities or min(capabilities) >= OLDEST_IN_CUDA_13:
        return None
    return "12.9" if {(10, 3), (12, 1)} & set(capabilities) else "12.8" if max(capabilities) >= (10, 0) else "12"


def _cuda_options(capabilities: Sequence[Capability]) -> list[str]:
    architectures = ";".join(f"{major}{minor}" for major, minor in sorted(set(capabilities)))
    options = ["-DGGML_CUDA=ON"] + [f"-DCMAKE_CUDA_ARCHITECTURES={architectures}"] * bool(architectures)
    if (toolkit := toolkit_needed(capabilities)) and sys.platform != "win32":
        # Debian's and NVIDIA's packages link cuda-12 to the newest 12.x, which also has what 12.8 added.
        options.append(f"-DCMAKE_CUDA_COMPILER=/usr/local/cuda-{'12' if toolkit == '12.8' else toolkit}/bin/nvcc")
    return options


def _capabilities(gpus: Iterable[Gpu]) -> list[Capability]:
    return [gpu.card.compute_capability for gpu in gpus if gpu.card.compute_capability and gpu.backend == "CUDA"]


def _options(rig: Rig) -> list[str]:
    options = []
    for gpu in rig.gpus:
        other = _BACKEND_OPTIONS.get(gpu.backend) or _FAMILY_OPTIONS.get(gpu.card.family)
        options += ["-DGGML_RPC=ON"] if gpu.remote else [other] if other else _cuda_options(_capabilities(rig.gpus))
    return list(dict.fromkeys(options))


def _pip() -> str:
    """Name this environment's pip: under pipx, or in a venv that is not activated, the one on PATH is another's."""
    on_path = shutil.which("pip")
    if on_path and Path(on_path).parent == Path(sys.executable).parent:
        return "pip"
    return f'& "{sys.executable}" -m pip' if sys.platform == "win32" else f"{shlex.quote(sys.executable)} -m pip"


def _build_command(program: str, options: Sequence[str]) -> str:
    if program != PYTHON_ENGINE:
        quoted = " ".join(f'"{option}"' if ";" in option else option for option in options)
        return f"cmake -B build {quoted} && cmake --build build -j --config Release --target llama-server"
    install = f'{_pip()} install --force-reinstall --no-cache-dir "{PYTHON_ENGINE}[server]=={TESTED_VERSIONS[-1]}"'
    if not options:
        return install
    joined = " ".join(options)
    return f'$env:CMAKE_ARGS="{joined}"; {install}' if sys.platform == "win32" else f'CMAKE_ARGS="{joined}" {install}'


def install_command(rig: Rig) -> str:
    """Return the command that builds llama-cpp-python for these cards."""
    return _build_command(PYTHON_ENGINE, _options(rig))


def _pascal_note(capability: Capability | None, capabilities: Sequence[Capability]) -> str:
    if capability is None or capability >= OLDEST_IN_CUDA_13:
        return ""
    toolkit = {"12": "12.x", "12.8": "12.8 or 12.9"}.get(toolkit_needed(capabilities) or "12", "12.9")
    return f" CUDA 13 dropped Pascal and Volta: this rig needs toolkit {toolkit} and a driver of R580 at most."


def unseen_card(program: str, name: str, capability: Capability | None, all_cards: Sequence[Capability]) -> Finding:
    """Report an NVIDIA card that the driver has and a build does not."""
    message = f"{program} does not see the {name}, so it is left out.{_pascal_note(capability, all_cards)}"
    return warning(Code.BUILD_LACKS_CARD, message, _build_command(program, _cuda_options(all_cards)))


def _can_use(listing: "Listing", gpu: Gpu) -> bool:
    if gpu.remote:
        return not listing.backends or "RPC" in listing.backends
    if gpu.name not in {device.name for device in listing.devices}:
        return False
    capability, built_for = gpu.card.compute_capability, listing.cuda_architectures
    # The driver compiles older code for a newer card, never the other way round.
    return not (gpu.backend == "CUDA" and capability and built_for) or (
        min(built_for) <= capability[0] * 100 + capability[1] * 10
    )


def listing_findings(listing: "Listing", rig: Rig, gpus: Sequence[Gpu]) -> tuple[Finding, ...]:
    unusable = [] if listing.problem else [gpu for gpu in gpus if not _can_use(listing, gpu)]
    if not unusable:
        return ()
    names = ", ".join(f"{gpu.name} ({gpu.card.name})" for gpu in unusable)
    note = _pascal_note(min(_capabilities(unusable), default=None), _capabilities(rig.gpus))
    message = f"This build of {listing.program} cannot use {names}.{note}"
    return (warning(Code.BUILD_LACKS_CARD, message, _build_command(listing.program, _options(rig))),)


@functools.cache  # `compare` and `bench --tune` plan many times, and each listing starts every card
def _listing(server: str | None, environment: frozenset[tuple[str, str]]) -> "Listing | None":
    from runtime.engine.listing import engine_listing, server_listing

    return server_listing(Path(server)) if server else engine_listing()


def build_findings(job: Job, launch: Launch) -> tuple[Finding, ...]:
    """Check this machine's build against the planned cards. For a described rig, say what its build will need."""
    rig, engine = job.rig, job.engine
    gpus = [rig.gpu(name) for name in launch.placement.devices]
    if not gpus:
        return ()
    if rig.detected and (engine.python or engine.program):
        listing = _listing(engine.program, frozenset(os.environ.items()))
        return listing_findings(listing, rig, gpus) if listing else ()
    capabilities = _capabilities(gpus)
    if note := _pascal_note(min(capabilities, default=None), capabilities):
        command = _build_command(PYTHON_ENGINE if engine.python else "llama-server", _options(rig))
        return (Finding(Code.NEEDS_CUDA_12, note.strip(), command),)
    return ()
