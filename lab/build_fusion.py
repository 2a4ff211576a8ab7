"""Compile the CUDA backend's own rules for fused kernels, without CUDA, so that tests can hold rigfit's against them.

They are plain C++ in the engine's source. This cuts them out, and exports `optimize` and the switch `tensor_cores`.
"""

import os
import re
import subprocess
from pathlib import Path

from lab.build_engine import source_folder
from runtime.engine.bindings import find_bindings

_BEFORE = """
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>
#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#define __host__
#define __device__
#define WARP_SIZE 32
extern "C" { bool tensor_cores; }
#define turing_mma_available(capability) tensor_cores
#define ggml_cuda_fusion_disabled() false
#define ggml_cuda_set_device(device)
#define cuda_ctx (&no_context)
static struct { int device; } no_context;
"""
_OPTIMIZE = (
    'extern "C" void optimize(ggml_backend_t, ggml_cgraph * cgraph, ggml_backend_graph_optimize_params * params) {'
)
# Each declaration by its file and a word of its first line, in an order that compiles.
_DECLARATIONS = {
    "mmq.cuh": ("ggml_cuda_mmq_needs_fallback", "ggml_cuda_mmq_fusion_supported"),
    "topk-moe.cuh": ("struct ggml_cuda_topk_moe_args",),
    "topk-moe.cu": ("bool ggml_cuda_should_use_topk_moe",),
    "ggml-cuda.cu": (
        "bool ggml_cuda_should_fuse_mul_mat",
        "ggml_cuda_match_shared_expert",
        "ggml_cuda_get_mul_mat_scale",
        "ggml_cuda_get_mul_mat_id_scale",
        "ggml_cuda_mul_mat_q_fusion_matches",
        r"const struct(?= \{\n    ggml_op op;)",
        "ggml_cuda_topk_moe_group_fusion",
        "ggml_cuda_topk_moe_fusion",
        "int MOE_WEIGHTED_REDUCTION_MAX_EXPERTS",  # runs on into the struct that follows it
        "ggml_cuda_match_moe_weighted_reduction",
    ),
}


def _cut(source: str, pattern: str) -> str:
    if not (found := re.search(pattern, source, re.MULTILINE | re.DOTALL)):
        raise RuntimeError(f"The engine's source has changed: nothing matches {pattern!r}.")
    return found[1]


def _program(cuda: Path) -> str:
    sources = {name: (cuda / name).read_text(encoding="utf-8") for name in _DECLARATIONS}
    parts = [
        _cut(sources[name], rf"^((?![ /])[^\n]*\b{word}\b.*?^\}};?$)")
        for name, words in _DECLARATIONS.items()
        for word in words
    ]
    # Without its first line, which asks for the card, and what follows the fusion rules.
    body = _cut(sources["ggml-cuda.cu"], r"^static void ggml_backend_cuda_graph_optimize\(.*?;(.*?)^#ifdef")
    return "\n".join([_BEFORE, *parts, _OPTIMIZE, body, "}"])


def compile_library(library: Path) -> None:
    bindings, ggml = find_bindings(), source_folder() / "vendor" / "llama.cpp" / "ggml"
    if bindings is None:
        raise RuntimeError("llama-cpp-python is not installed. Run the tests with scripts/test.")
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", f"-I{ggml}/include", f"-I{ggml}/src"]
    command = [*compiler, "-xc++", "-", "-o", str(library), f"-L{bindings.library_folder}", "-lggml-base"]
    subprocess.run(command, input=_program(ggml / "src" / "ggml-cuda").encode(), check=True)
