"""The llama-server that will run a plan, and the flags that it speaks."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from fit.llamacpp.engine import Engine
from gguf_tools.errors import EngineError, InputError

TIMEOUT_S = 60  # starting CUDA on eight cards without persistence mode takes tens of seconds
_FLAG = r"--?[A-Za-z][\w.-]*"
_FLAGS_OF_LINE = re.compile(rf"^ {{0,4}}({_FLAG}(?:, *{_FLAG})*).*", re.MULTILINE)


def find_llama_server(path: str | None) -> Path | None:
    """Return the program that `path` names, as a file, a build folder or a command; without one, the one on PATH."""
    if path is None:
        found = shutil.which("llama-server")
        return Path(found).absolute() if found else None
    given = os.path.expanduser(path)  # noqa: PTH111 (Path would drop the ./ that tells a file from a command)
    folders = os.pathsep.join(str(Path(given, inner)) for inner in ("", "bin", "build/bin"))
    found = shutil.which(given) or shutil.which("llama-server", path=folders) or shutil.which(given, path=".")
    if found is None:
        raise InputError(f"--llama-server: there is no program to run at {path!r}.")
    return Path(found).absolute()


def ask_server(server: Path, flag: str, env: Mapping[str, str]) -> str:
    """Return what the program prints for a flag such as `--help`."""
    # A stale LLAMA_ARG_ variable is an error to it before it reads any flag.
    clean = {name: value for name, value in env.items() if not name.startswith("LLAMA_ARG_")}
    try:
        run = subprocess.run(
            [server, flag],
            env=clean,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineError(f"Could not run {server} {flag}: {error}") from None
    if run.returncode:
        last = (run.stderr.strip().splitlines() or [f"exit status {run.returncode}"])[-1]
        raise EngineError(f"{server} {flag} failed: {last[:200]}. Repair it, or name another with --llama-server.")
    return f"{run.stdout}\n{run.stderr}"


def flags_in(help_text: str) -> frozenset[str]:
    """Return the flags that a `--help` offers. A removed one may still be listed, only to say so."""
    lines = [match for match in _FLAGS_OF_LINE.finditer(help_text) if "has been removed" not in match[0]]
    return frozenset(flag for match in lines for flag in re.findall(_FLAG, match[1]))


def read_engine(server: Path | None) -> Engine:
    if server is None:
        return Engine()
    status = server.stat()
    return _read(server, status.st_size, status.st_mtime_ns)


@functools.cache  # in this process only: the flags live in libraries that a rebuild changes without touching the file
def _read(server: Path, *identity: int) -> Engine:
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}  # or it spends seconds on starting each card
    flags = flags_in(ask_server(server, "--help", env))
    if not {"--ctx-size", "--port"} <= flags:
        raise InputError(f"{server} is not a llama-server: its --help has no --ctx-size and --port.")
    version = re.search(r"^version: (.+)", ask_server(server, "--version", env), re.MULTILINE)
    return Engine(flags=flags, version=version[1].strip() if version else "", program=str(server))
