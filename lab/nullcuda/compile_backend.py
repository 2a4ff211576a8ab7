"""Compiles the host code of the engine's CUDA backend with a plain C++ compiler. It needs CUDA's headers, not nvcc."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab.build_engine import VERSION, engine_source, pip
from lab.cache import edition, made
from lab.nullcuda.host_code import host_code

HERE = Path(__file__).resolve().parent
COMPILER = ("g++", "-std=c++17", "-fPIC", "-DNDEBUG")

_HEADER_PACKAGES = ("nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88", "nvidia-cuda-cccl==13.0.85")
# prelude.h stands in for these, or the host code does without them.
_EMPTY_HEADERS = (
    "cublas_v2.h",
    "cublasLt.h",
    "nvml.h",
    "cub/cub.cuh",
    "cooperative_groups.h",
    "cooperative_groups/reduce.h",
)
_CACHE_TYPES = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "bf16", "f16", "f8_e4m3")
_VECTOR_TYPES = ("q4_0", "q8_0", "f16", "bf16", "f8_e4m3")  # the default of GGML_CUDA_FA_QUANTS
_TEMPLATE_FAMILIES = ("mmq", "fattn-mma", "fattn-tile", "mmf")
_BUSY_UNIT = "ggml-cuda"  # a load spends its time here, so this alone is worth optimizing
SOURCES = (HERE / "host_code.py", HERE / "prelude.h", HERE / "compile_backend.py")


def backend_objects() -> list[Path]:
    """Return the backend's object files."""
    return sorted(made(f"{VERSION}/cuda-host-code-{edition(*SOURCES)}", _compile_all).glob("*.o"))


def include_flags() -> list[str]:
    headers = made("cuda-headers-13.0", lambda folder: pip("install", "--no-deps", "-t", folder, *_HEADER_PACKAGES))
    folders = [engine_source() / part for part in ("include", "src", "common", "vendor", "ggml/include", "ggml/src")]
    return [f"-isystem{headers}/nvidia/cu13/include", *(f"-isystem{folder}" for folder in folders)]


def _build_options() -> list[str]:
    """Return the definitions of a default build for compute capability 6.0 to 12.0, without NCCL."""
    names = ["GGML_BACKEND_BUILD", "GGML_BACKEND_SHARED", "GGML_SHARED", "GGML_CUDA_USE_GRAPHS"]
    names += ["__CUDA_ARCH_LIST__=600,610,700,750,800,860,890,900,1200", 'GGML_CUDA_FA_QUANTS="default"']
    for key in _CACHE_TYPES:
        for value in _CACHE_TYPES:
            has_kernel = key == value and key in _VECTOR_TYPES
            names.append(f"GGML_CUDA_FA_{key.upper()}_{value.upper()}={int(has_kernel)}")
    return [f"-D{name}" for name in names]


def _units(cuda: Path) -> dict[str, str]:
    """Return the text of each unit by name. A family of templates is one unit, so that its header is read once."""
    instances = cuda / "template-instances"
    families = {family: sorted(instances.glob(f"{family}-*.cu")) for family in _TEMPLATE_FAMILIES}
    families["fattn-vec"] = [instances / f"fattn-vec-instance-{kind}-{kind}.cu" for kind in _VECTOR_TYPES]
    units = {}
    for family, files in families.items():
        lines = [line for file in files for line in file.read_text(encoding="utf-8").splitlines()]
        includes = dict.fromkeys(line for line in lines if line.startswith("#include"))
        units[f"{family}-instances"] = "\n".join([*includes, *(line for line in lines if line not in includes)])
    units |= {file.stem: f'#include "{file}"' for file in cuda.glob("*.cu")}
    return {_BUSY_UNIT: units[_BUSY_UNIT]} | units  # the slowest first, so that no core waits for it at the end


def _compile_all(folder: Path) -> None:
    print("Compiling the CUDA backend's host code, once. This takes about a minute on two cores.", file=sys.stderr)
    cuda = engine_source() / "ggml" / "src" / "ggml-cuda"
    for name in _EMPTY_HEADERS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    compiler = [*COMPILER, "-w", f"-I{folder}", f"-I{cuda}/template-instances", *include_flags()]

    def filtered(text: str, *already_read: Path) -> str:
        # -imacros takes only a header's macros and include guards, so its text is left out.
        macros = [f"-imacros{header}" for header in already_read]
        command = [*compiler, *_build_options(), *macros, "-E", "-P", "-xc++", "-"]
        return host_code(subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout)

    # Nearly every unit starts with common.cuh, so that is precompiled too. Reordering drops its unused functions.
    prelude, common, precompiled = HERE / "prelude.h", cuda / "common.cuh", folder / "precompiled.h"
    precompiled.write_text(f'#include "{prelude}"\n' + filtered(f'#include "{common}"', prelude), encoding="utf-8")
    subprocess.run([*compiler, "-ftoplevel-reorder", "-xc++-header", precompiled], check=True)

    def compile_unit(name: str, text: str) -> None:
        options = ["-O1" if name == _BUSY_UNIT else "-ftoplevel-reorder", f"-include{precompiled}"]
        command = [*compiler, *options, "-xc++", "-c", "-", f"-o{folder / name}.o"]
        subprocess.run(command, input=filtered(text, prelude, common), text=True, check=True)

    units = _units(cuda)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_unit, units, units.values()))
    (folder / "precompiled.h.gch").unlink()
