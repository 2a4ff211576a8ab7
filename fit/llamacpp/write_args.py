"""A launch as llama-server's arguments, in the dialect of the build that will run it."""

from collections.abc import Iterator

from fit.hardware.rig import HOST, Rig
from fit.hardware.rpc import endpoints
from fit.job import Job
from fit.launch import Launch, Settings
from fit.llamacpp.engine import Engine
from fit.placement import Placement
from fit.units import MIB

# What builds without `--load-mode` take for each of its values.
_OLD_LOAD_FLAGS = {
    "none": ("--no-mmap",),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
}
_FLASH_ATTENTION = {True: "on", False: "off", None: "auto"}

Flag = tuple[object, ...]


def server_argv(job: Job, launch: Launch) -> list[str]:
    flags = [
        ("-m", job.model.path),
        *_placement(job.rig, launch.placement),
        *_context(launch.settings),
        *_host(job.engine, launch.settings),
        *_companions(job, launch.settings),
        *_if_known(job.engine, "--fit", "off"),
        launch.extra_args,
    ]
    return [str(word) for flag in flags for word in flag]


def _if_known(engine: Engine, flag: str, *values: object) -> Iterator[Flag]:
    if engine.knows(flag):
        yield (flag, *values)


def _placement(rig: Rig, placement: Placement) -> Iterator[Flag]:
    if servers := endpoints(rig, placement):
        yield "--rpc", ",".join(servers)  # first, since it creates the devices that the next flags name
    yield "--device", ",".join(placement.devices) or "none"
    yield "-ngl", placement.gpu_layers
    if len(placement.devices) > 1:
        yield "-ts", ",".join(map(str, placement.tensor_split))
    if placement.rules:
        buffers = {HOST: "CPU"} | {gpu.name: gpu.buffer_name for gpu in rig.gpus}
        yield "-ot", ",".join(f"{rule.pattern}={buffers[rule.device]}" for rule in placement.rules)


def _context(settings: Settings) -> Iterator[Flag]:
    yield "-c", settings.context, "-np", settings.n_parallel
    yield "-ctk", settings.cache_k, "-ctv", settings.cache_v
    yield "-fa", _FLASH_ATTENTION[settings.flash_attention]
    yield "-b", settings.batch, "-ub", settings.ubatch
    if settings.moe_cache:
        yield "--moe-cache-mib", settings.moe_cache // MIB, "--moe-cache-cpu-share", f"{settings.moe_cpu_share:g}"
    switches = {
        "--kv-unified": settings.unified_cache,
        "--swa-full": settings.swa_full,
        "--no-kv-offload": not settings.offload_cache,
        "--no-op-offload": not settings.op_offload,
        "--no-host": not settings.pinned,
        "--no-repack": not settings.repack,
        "--embeddings": settings.embeddings,
    }
    yield tuple(flag for flag, on in switches.items() if on)


def _host(engine: Engine, settings: Settings) -> Iterator[Flag]:
    yield "-t", settings.threads, "-tb", settings.batch_threads
    if engine.knows("--load-mode"):
        yield "--load-mode", settings.load_mode
    else:
        yield _OLD_LOAD_FLAGS.get(settings.load_mode, ())
    if settings.numa.engine_mode:
        yield "--numa", settings.numa.engine_mode
    yield from _if_known(engine, "--cache-ram", max(-1, settings.prompt_cache // MIB))
    yield from _if_known(engine, "--ctx-checkpoints", settings.checkpoints)


def _companions(job: Job, settings: Settings) -> Iterator[Flag]:
    if job.projector:
        yield "--mmproj", job.projector.path
        if settings.projector_device == HOST:
            yield ("--no-mmproj-offload",)
        elif settings.projector_device:
            yield from _if_known(job.engine, "--mmproj-device", settings.projector_device)
    if job.draft:
        yield "-md", job.draft.path
        if settings.draft_device:
            on_host = settings.draft_device == HOST
            yield "-devd", "none" if on_host else settings.draft_device
            yield "-ngld", 0 if on_host else len(job.draft.layers) + 1
    if job.draft or job.request.mtp:
        yield from _if_known(job.engine, "--spec-type", "draft-mtp" if job.request.mtp else "draft-simple")
        yield "--spec-draft-n-max" if job.engine.knows("--spec-draft-n-max") else "--draft-max", settings.draft_tokens
    for adapter in job.adapters:
        yield "--lora", _csv_field(adapter.path)


def _csv_field(text: str) -> str:
    """`--lora` reads its value as a CSV row (common/arg.cpp, parse_csv_row)."""
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text
