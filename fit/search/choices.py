"""From a request to the settings that the search may choose between."""

from dataclasses import replace

from fit.hardware.rig import HOST
from fit.job import Job
from fit.launch import Launch, Settings
from fit.llamacpp.draft import DRAFT_TOKENS
from fit.llamacpp.flash_attention import cache_type_problem, has_flash_attention
from fit.memory.breakdown import Breakdown
from fit.memory.estimate import estimate
from fit.placement import Placement
from fit.speed.workload import Workload
from fit.units import MIB, round_up
from gguf_tools.errors import InputError

_UBATCHES = (512, 1024, 2048, 4096)
SMALL_UBATCHES = (256, 128)  # tried only when nothing else fits
_BATCH = 2048  # llama-server's default
_MOST_SEQUENCES = 256  # LLAMA_MAX_SEQ
_MOST_TOKENS = 2**30  # the engine counts them in 32 bits
_MOST_THREADS = 512  # GGML_MAX_N_THREADS
_COMPANION_SHARE = 0.6  # a draft model and projector go to a card only if they leave it some room


def flash_attention_for(job: Job) -> bool:
    """`-fa auto` would leave open what was counted, so a plan always says on or off."""
    return has_flash_attention(job.model) or (not job.rig.gpus and job.model.architecture != "grok")


def require_valid(job: Job, *, flash_attention: bool) -> None:
    request, model = job.request, job.model
    context = request.context if isinstance(request.context, int) else 1
    _require_between("--parallel", request.parallel, 1, _MOST_SEQUENCES)
    _require_between("--ctx", context, 1, _MOST_TOKENS // request.parallel)
    _require_between(
        "--ubatch", request.ubatch, request.parallel * (1 + DRAFT_TOKENS * bool(request.mtp or job.draft)), 2**16
    )
    _require_between("--threads", request.threads, 1, _MOST_THREADS)
    _require_between("--moe-hit-rate", request.moe_hit_rate, 0, 1)
    for flag, value in (
        ("--n-cpu-moe", request.cpu_moe),
        ("--margin", request.margin),
        ("--cache-ram", request.cache_ram),
    ):
        _require_between(flag, value, 0, 2**60)
    _require_between("--moe-cache", request.moe_cache, 0, 2**50)
    if problem := cache_type_problem(model, request.cache_type, flash_attention=flash_attention):
        raise InputError(f"--cache-type {request.cache_type} cannot be used: {problem}. Leave it at f16.")
    if request.moe_cache and not (model.expert_count and job.rig.gpus and job.engine.has_expert_cache):
        raise InputError(
            "--moe-cache needs a model with experts, a GPU, and an engine that has the cache. Leave it out."
        )
    if request.mtp and not any(layer.nextn for layer in (job.draft or model).layers):
        raise InputError(
            "--mtp needs a model with NextN layers, and this one has none. Use --draft with a small model."
        )


def _require_between(flag: str, value: float | None, low: int, high: int) -> None:
    if value is not None and not low <= value <= high:
        raise InputError(f"{flag} must be between {low} and {high}, not {value}.")


def base_settings(job: Job, context: int, *, flash_attention: bool) -> Settings:
    request = job.request
    settings = Settings(
        context=context * request.parallel,
        threads=1,  # set with the NUMA policy, once the bytes in RAM are known
        batch_threads=1,
        n_parallel=request.parallel,
        cache_k=request.cache_type,
        cache_v=request.cache_type,
        flash_attention=flash_attention,
        moe_cache=round_up(request.moe_cache or 0, MIB),
        prompt_cache=(request.cache_ram or 0) // MIB * MIB,
        draft_tokens=DRAFT_TOKENS if job.draft or request.mtp else 0,
        rollback_tokens=DRAFT_TOKENS if request.mtp else 0,
    )
    return _with_companions(job, with_ubatch(settings, request.ubatch or _UBATCHES[0]))


def with_ubatch(settings: Settings, ubatch: int) -> Settings:
    return replace(settings, ubatch=ubatch, batch=max(_BATCH, ubatch))


def ubatch_choices(job: Job, settings: Settings, turn: Workload) -> list[Settings]:
    if job.request.ubatch or not job.rig.gpus:
        return [settings]
    return [with_ubatch(settings, size) for size in _UBATCHES if size <= max(turn.prompt, _UBATCHES[0])]


def companion_bytes(job: Job, settings: Settings) -> dict[str, int]:
    """Return what a draft model and a projector take on their devices, whatever the placement."""
    if not (job.draft or job.projector):
        return {}
    counts = estimate(job, Launch(Placement((), (HOST,) * (len(job.model.layers) + 1)), settings))
    drafts = counts.draft if job.draft else {}
    return {
        name: (drafts.get(name, Breakdown()) + counts.projector.get(name, Breakdown())).total
        for name in {*drafts, *counts.projector}
    }


def _with_companions(job: Job, settings: Settings) -> Settings:
    """Put them on the fastest card that has room: a draft model helps only if it is quick."""

    def on(name: str) -> Settings:
        return replace(
            settings, draft_device=name if job.draft else None, projector_device=name if job.projector else None
        )

    cards = [gpu for gpu in job.rig.gpus if not gpu.remote]
    if job.projector and not job.engine.places_projector:
        cards = cards[:1]  # such a build always takes the first
    for gpu in sorted(cards, key=lambda gpu: (-gpu.card.bandwidth_gbs, -gpu.free_bytes)):
        if companion_bytes(job, on(gpu.name)).get(gpu.name, 0) <= _COMPANION_SHARE * gpu.free_bytes:
            return on(gpu.name)
    return on(HOST)
