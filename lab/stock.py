"""A llama.cpp that other people built: conda-forge's CUDA build 7880, on a driver that only counts.

Its buffers are those of real CUDA cards. Its kernels do nothing, so its answers mean nothing. It needs micromamba.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from fit.hardware.catalogue import find_card
from lab.cache import edition, made

_DRIVER = Path(__file__).with_name("stock_driver.c")
_CUDA_LIBRARIES = ("libcudart.so.12", "libcublas.so.12", "libcuda.so.1")
_MULTIPROCESSORS = 30  # they have no bearing on a count


def cuda_7880() -> Path:
    """Return its llama-server, which sees the cards of `stock_env`."""
    return made(f"cuda-7880-{edition(_DRIVER)}", _install) / "bin" / "llama-server"


def stock_env(cards: Iterable[tuple[str, int]]) -> dict[str, str]:
    """Return the variables that give that build these NVIDIA cards, as (name, MiB): CUDA0, CUDA1..."""
    described = []
    for name, size in cards:
        capability = find_card(name).compute_capability
        if capability is None:
            raise ValueError(f"The {name} is not a CUDA card.")
        described.append(f"{name}:{size}:{capability[0] * 100 + capability[1] * 10}:{_MULTIPROCESSORS}")
    return {"NULLCUDA_GPUS": ",".join(described)}


def _install(prefix: Path) -> None:
    if shutil.which("micromamba") is None:
        raise RuntimeError("micromamba is missing. It installs the llama.cpp builds of conda-forge.")
    into = ["--quiet", "--yes", "--prefix", str(prefix), "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", *into, "libstdcxx", "libgomp", "openssl"], check=True)
    # Without its dependencies, which are a gigabyte of CUDA libraries that the driver replaces.
    as_if_cuda = os.environ | {"CONDA_OVERRIDE_CUDA": "12.9"}
    subprocess.run(["micromamba", "install", *into, "--no-deps", "llama.cpp=7880=cuda129*"], env=as_if_cuda, check=True)
    _compile_driver(prefix / "lib")


def _compile_driver(libraries: Path) -> None:
    undefined = ["nm", "--dynamic", "--undefined-only", str(libraries / "libggml-cuda.so")]
    wanted = re.findall(r" (_*cu\w+)", subprocess.run(undefined, capture_output=True, text=True, check=True).stdout)
    defined = set(re.findall(r"\w+", _DRIVER.read_text()))
    (libraries / "nothing.h").write_text("".join(f"NOTHING({name})\n" for name in wanted if name not in defined))
    compiler = [os.environ.get("CC", "cc"), "-w", "-shared", "-fPIC", f"-I{libraries}", str(_DRIVER)]
    for name in _CUDA_LIBRARIES:
        linking = f"-Wl,-soname,{name},--default-symver,-Bsymbolic"
        subprocess.run([*compiler, linking, "-o", str(libraries / name)], check=True)
