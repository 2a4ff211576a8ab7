"""Links null CUDA against the lab's engine."""

import subprocess
from functools import partial
from pathlib import Path

from lab.build_engine import VERSION, build_folder
from lab.cache import edition, made
from lab.nullcuda.compile_backend import COMPILER, HERE, SOURCES, backend_objects, include_flags

_OWN_SOURCES = [HERE / name for name in ("runtime.cpp", "backend.cpp", "shortcuts.cpp")]


def library() -> Path:
    """Return the ggml backend, for GGML_BACKEND_PATH and LD_PRELOAD."""
    name = edition(*_OWN_SOURCES, *SOURCES)
    return made(f"{VERSION}/libnullcuda-{name}.so", _link_library)


def exercise() -> Path:
    """Return the program that works a launch to its full context."""
    source = HERE / "exercise.cpp"
    return made(f"{VERSION}/exercise-{edition(source)}", partial(link_program, source))


def link_program(source: Path, target: Path) -> None:
    """Compile a program that uses the engine's libraries."""
    _compile([source], target, ["llama-common", "llama", "ggml", "ggml-base"])


def _link_library(target: Path) -> None:
    options = ["-O1", "-shared", "-Wl,-z,defs,-z,nodelete,-Bsymbolic"]
    _compile([*options, *_OWN_SOURCES, *backend_objects()], target, ["ggml-base", "ggml-cpu", "dl"])


def _compile(arguments: list[str | Path], target: Path, libraries: list[str]) -> None:
    engine = build_folder() / "bin"
    linked = [f"-L{engine}", f"-Wl,-rpath,{engine}", *(f"-l{name}" for name in libraries)]
    subprocess.run([*COMPILER, "-Wall", *include_flags(), *arguments, "-o", target, *linked], check=True)
