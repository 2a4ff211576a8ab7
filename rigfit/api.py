"""`rigfit.plan` and `rigfit.load`."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from fit.llamacpp.engine import Engine
from fit.plan import Plan
from fit.request import Request
from fit.request_options import request_with
from runtime.planning import plan_job, prepare_job
from runtime.rigs.resolve import resolve_rig

if TYPE_CHECKING:
    from llama_cpp import Llama

Source = str | os.PathLike[str]
Size = int | str  # bytes, or text such as "24GB"


def plan(
    model: Source,
    *,
    gpus: str | Sequence[str] = (),
    ram: Size | None = None,
    ram_bandwidth: float | str | None = None,
    cores: int | None = None,
    sockets: int | None = None,
    backend: Literal["cuda", "rocm", "vulkan", "metal", "sycl"] | None = None,
    rig: Source | None = None,
    rpc: str | Sequence[str] = (),
    ctx: int | str | None = None,
    parallel: int = 1,
    goal: str = "chat",
    depth: int | str | None = None,
    device: str | Sequence[str] = (),
    split_mode: Literal["auto", "layer", "tensor"] = "auto",
    cache_type: str = "f16",
    ubatch: int | None = None,
    threads: int | None = None,
    moe_cache: Size | None = None,
    moe_hit_rate: float | None = None,
    cpu_moe: bool = False,
    n_cpu_moe: int | None = None,
    margin: Size | None = None,
    cache_ram: Size | None = None,
    mmproj: Source | None = None,
    draft: Source | None = None,
    mtp: bool | None = False,
    draft_tokens: int | None = None,
    acceptance: float | None = None,
    loras: Source | Sequence[Source] = (),
    embeddings: bool = False,
    reranking: bool = False,
    logits_all: bool = False,
    allow_disk: bool = False,
    verify: bool = True,
) -> Plan:
    """Fit a model to a rig, by default this machine. The keywords are the options of `rigfit plan`.

    A plan that does not fit is returned all the same, with `fits` false. Bad input raises InputError.
    """
    request = request_with(Request(), locals())  # the keywords are those of REQUEST_OPTIONS
    machine = resolve_rig(
        gpus=_several(gpus),
        ram=f"{ram}B" if isinstance(ram, int) else ram,
        ram_bandwidth=None if ram_bandwidth is None else str(ram_bandwidth),
        cores=cores,
        sockets=sockets,
        backend=backend,
        rig_file=_text(rig),
        rpc=_several(rpc),
        python=True,
    )
    return plan_job(prepare_job(os.fspath(model), machine, request, Engine(python=True)), advice=True)


def load(
    plan: Plan | Source,
    *,
    on_progress: Callable[[float], None] | None = None,
    save: Literal["lazy", "eager"] = "lazy",
    **llama_kwargs: Any,
) -> "Llama":
    """Return a `llama_cpp.Llama` placed as a plan, or a preset given by name or file, says.

    Other keywords go to `Llama`; those that would change its memory are refused.
    """
    from runtime.python_engine.load import load_llama

    if not isinstance(plan, Plan):
        from runtime.presets.restore import plan_from_preset
        from runtime.presets.store import open_preset

        plan = plan_from_preset(open_preset(plan), Engine(python=True))
    return load_llama(plan, on_progress=on_progress, save=save, **llama_kwargs)


def _text(source: Source | None) -> str | None:
    return None if source is None else os.fspath(source)


def _several(values: Source | Sequence[Source]) -> tuple[str, ...]:
    return tuple(str(value) for value in ([values] if isinstance(values, str | os.PathLike) else values))
