"""A launch as the worker takes it: the values that llama-server would put in the engine's structs."""

from collections.abc import Callable
from dataclasses import replace

from fit.hardware.rig import Family
from fit.job import Job
from fit.launch import Launch, Settings
from fit.llamacpp.draft import draft_launch
from gguf_tools.model import Model
from gguf_tools.types import type_named

_FLASH_ATTENTION = {None: -1, False: 0, True: 1}  # llama_flash_attn_type
_MTP_CONTEXT = 1  # llama_context_type
_BEFORE_TURING = (Family.PASCAL, Family.PASCAL_FP16, Family.VOLTA, Family.AMD)  # common.cuh, turing_mma_available


def order_for(job: Job, launch: Launch, path_of: Callable[[Model], str]) -> dict[str, object]:
    settings = launch.settings
    order: dict[str, object] = {
        "cards": [
            {"name": gpu.name, "remote": bool(gpu.remote), "tensor_cores": gpu.card.family not in _BEFORE_TURING}
            for gpu in job.rig.gpus
        ],
        "fusion": job.request.margin is None and bool(launch.placement.devices),  # it is part of the allowance
        "model": _model(path_of(job.model), launch, mtp=job.request.mtp),
        "context": _context(settings, job.outputs(settings)),
    }
    if job.draft or job.request.mtp:
        draft = draft_launch(job, launch)
        outputs = replace(job, request=replace(job.request, logits_all=False)).outputs(draft.settings)
        order["draft"] = {
            "model": job.draft and _model(path_of(job.draft), draft, mtp=job.request.mtp),
            "context": _context(draft.settings, outputs) | {"ctx_type": _MTP_CONTEXT if job.request.mtp else 0},
        }
    if job.projector:
        device = launch.projector_device
        order["projector"] = {"path": path_of(job.projector), "device": device}
    return order


def _model(path: str, launch: Launch, *, mtp: bool) -> dict[str, object]:
    placement, settings = launch.placement, launch.settings
    return {
        "path": path,
        "devices": placement.devices,
        "tensor_split": placement.tensor_split,
        "rules": [(rule.pattern, rule.device) for rule in placement.rules],
        "params": {
            "n_gpu_layers": placement.gpu_layers,
            "use_extra_bufts": settings.repack,
            "no_host": not settings.pinned,
            "load_mtp": mtp,
        },
    }


def _context(settings: Settings, outputs: int) -> dict[str, object]:
    return {
        "n_ctx": settings.context,
        "n_batch": settings.batch,
        "n_ubatch": settings.ubatch,
        "n_seq_max": settings.n_parallel,
        "n_rs_seq": settings.rollback_tokens,
        "n_outputs_max": outputs,
        "flash_attn_type": _FLASH_ATTENTION[settings.flash_attention],
        "type_k": type_named(settings.cache_k).id,
        "type_v": type_named(settings.cache_v).id,
        "moe_cache_size": settings.moe_cache,
        "moe_cache_cpu_share": settings.moe_cpu_share,
        "embeddings": settings.embeddings,
        "offload_kqv": settings.offload_cache,
        "op_offload": settings.op_offload,
        "swa_full": settings.swa_full,
        "kv_unified": settings.unified_cache,
    }
