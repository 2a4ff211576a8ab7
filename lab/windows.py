"""Windows under Wine: conda-forge's Python for it, and PowerShell. `python -m lab.windows` builds it.

Wine shows imports, paths, quoting and processes, and nothing of drivers. It needs wine, MinGW and micromamba.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from lab.cache import edition, made

_CHECKOUT = Path(__file__).parents[1]
_SOURCES = Path(__file__).with_name("windows_programs")
_COMPILER = "x86_64-w64-mingw32-gcc"
_PYTHON = "3.11"
# pip picks markers for the system that it runs on, so what only Windows needs is named. NumPy 2 needs a newer Wine.
_ALSO_NEEDED = ("colorama", "numpy<2")
PROGRAMS = ("wine", _COMPILER, "micromamba")
POWERSHELL_ENV = {
    "POWERSHELL_TELEMETRY_OPTOUT": "1",
    "POWERSHELL_UPDATECHECK": "Off",
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
}


def windows_path(path: Path) -> str:
    """Return the path as a program under Wine names it."""
    return "Z:" + str(path).replace("/", "\\")


def python() -> Path:
    """Return a python.exe with rigfit's dependencies."""
    name = f"windows/python-{edition(_CHECKOUT / 'pyproject.toml', _SOURCES / 'prng.c')}"
    return made(name, _install_python) / "python.exe"


def print_arguments() -> Path:
    """Return a program that prints each of its arguments on a line, and then each of its CUDA_ variables."""
    source = _SOURCES / "print_arguments.c"
    folder = made(f"windows/print-{edition(source)}", lambda into: compile_c(source, into / "print.exe", "-municode"))
    return folder / "print.exe"


def powershell() -> Path:
    """Return PowerShell 7 for Linux, which parses as it does on Windows."""
    return made("powershell", lambda prefix: _create(prefix, "linux-64", "powershell")) / "bin" / "pwsh"


def wine_env() -> dict[str, str]:
    """Return the variables under which `wine` runs this checkout's rigfit."""
    folder = python().parent
    return _variables(made("windows/prefix", _boot)) | {
        "WINEPATH": f"{windows_path(folder)};{windows_path(folder / 'Library' / 'bin')}",
        "PYTHONPATH": windows_path(_CHECKOUT),
    }


def _variables(prefix: Path) -> dict[str, str]:
    # Without Mono and Gecko, which Wine would offer to download.
    return {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml=", "LC_ALL": "C.UTF-8"}


def _boot(prefix: Path) -> None:
    env = os.environ | _variables(prefix)
    subprocess.run(["wine", "wineboot", "--init"], env=env, check=True, capture_output=True)
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=env, check=True, capture_output=True)
    subprocess.run(["wineserver", "--wait"], env=env, check=True)  # the folder is about to be renamed


def _create(prefix: Path, platform: str, *packages: str) -> None:
    into = ["--quiet", "--yes", "--prefix", str(prefix), "--channel", "conda-forge", "--platform", platform]
    subprocess.run(["micromamba", "create", *into, *packages], check=True, stdout=subprocess.DEVNULL)


def compile_c(source: Path, output: Path, *options: str) -> None:
    output.parent.mkdir(exist_ok=True)
    subprocess.run([_COMPILER, str(source), "-o", str(output), *options], check=True)


def _install_python(prefix: Path) -> None:
    _create(prefix, "win-64", f"python={_PYTHON}")
    compile_c(_SOURCES / "prng.c", prefix / "bcryptprimitives.dll", "-shared", "-ladvapi32")
    project = tomllib.loads((_CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for_windows = ["--platform", "win_amd64", "--python-version", _PYTHON, "--only-binary=:all:"]
    into = ["--no-compile", "--upgrade", "--target", str(prefix / "Lib" / "site-packages")]
    install = [sys.executable, "-m", "pip", "install", "--quiet", *for_windows, *into]
    subprocess.run([*install, *project["dependencies"], *_ALSO_NEEDED], check=True)


if __name__ == "__main__":
    wine_env()
    print(python(), print_arguments(), powershell(), sep="\n")
