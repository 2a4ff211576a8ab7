"""Embedding tables that the engine leaves on disk and reads by rows (`--lazy-mode auto`)."""

from collections.abc import Sequence
from itertools import pairwise

from fit.hardware.rig import Backend
from fit.job import Job
from fit.units import GIB
from gguf_tools.model import Tensor

# Those created with TENSOR_READ_LAZY, in src/models/.
_TABLE = "per_layer_token_embd.weight"
_ARCHITECTURES = ("deepseek41", "gemma4", "qwen4exp")
_LARGEST_LOADED = 4 * GIB  # llama-model-loader.cpp, lazy_read::add
_FLAGS = ("--lazy-mode", "--lazy_mode", "-lzm")


def lazy_tables(job: Job, extra_args: Sequence[str] = ()) -> tuple[Tensor, ...]:
    """Return the tables that every count has among the host's weights, but that are neither loaded nor pinned."""
    table = job.model.by_name.get(_TABLE)
    if table is None or table.size <= _LARGEST_LOADED:
        return ()
    if job.model.architecture not in _ARCHITECTURES or not job.engine.reads_embeddings_lazily:
        return ()
    if any(flag in _FLAGS and value == "off" for flag, value in pairwise(extra_args)):
        return ()
    # Beside an integrated GPU the engine maps no files, but for Metal (llama-model.cpp, load_tensors).
    if any(gpu.shares_ram and gpu.backend is not Backend.METAL for gpu in job.rig.gpus):
        return ()
    return (table,)


def lazy_bytes(job: Job, extra_args: Sequence[str] = ()) -> int:
    return sum(table.size for table in lazy_tables(job, extra_args))
