"""A llama-server command, read without a model or a rig."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fit.codes import Code
from fit.findings import Finding, warning
from fit.launch import NumaPolicy, Settings
from fit.llamacpp.engine import Engine
from fit.llamacpp.options import Given, from_arguments, from_variables
from fit.llamacpp.override_kv import Keys, overridden_keys
from fit.llamacpp.passthrough import passed_on, spelling_findings
from fit.llamacpp.patterns import portable_pattern
from fit.llamacpp.values import INT32, Values, csv_row, decimal, refusal
from fit.memory.kv_cache import CACHE_TYPES
from fit.units import MIB
from gguf_tools.errors import InputError

# The engine's defaults (common/common.h, tools/server/server.cpp) and limits (src/llama.cpp, src/llama-cparams.h).
AUTO_SLOTS, BATCH, UBATCH, CACHE_RAM_MIB, CHECKPOINTS, DRAFT_TOKENS = 4, 2048, 512, 8192, 32, 3
MOST_SLOTS, MOST_DEVICES, MOST_RULES = 256, 16, 4095
EXPERTS_PATTERN = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
DENSE_PATTERN = r"\.ffn_(up|down|gate)\."
LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")
HUB = "https://huggingface.co"


@dataclass(frozen=True)
class Override:
    """One `-ot` entry, or one that `--cpu-moe` and its like stand for."""

    pattern: str
    buffer: str  # CPU, CUDA0, RPC0[host:port]
    origin: str  # what the user wrote for it


@dataclass(frozen=True)
class Command:
    """None is what the command leaves to the engine."""

    model: str | None  # as `open_model` takes it
    settings: Settings  # but for what depends on the model or the rig, which `launch_of` fills in
    context: int | None  # 0: the model's own
    slots_given: bool
    threads: int | None  # 0: every logical CPU
    batch_threads: int | None
    gpu_layers: int | None  # negative: all
    devices: tuple[str, ...] | None
    split_mode: str
    main_gpu: int
    tensor_split: tuple[float, ...]
    overrides: tuple[Override, ...]
    fit: bool
    rpc: tuple[str, ...]
    cache_ram_given: bool
    projector: str | None
    projector_device: str | None  # "none": the CPU
    draft: str | None
    draft_devices: tuple[str, ...] | None
    mtp: bool
    loras: tuple[str, ...]
    keys: Keys  # of the model, as `--override-kv` replaces them
    extra_args: tuple[str, ...]
    findings: tuple[Finding, ...]


def read_command(
    args: Sequence[str], variables: Mapping[str, str] | None = None, engine: Engine | None = None
) -> Command:
    """Read llama-server's arguments and `LLAMA_ARG_*` variables. `engine` decides which spellings are still good."""
    engine = engine or Engine()
    given = [*from_variables(variables or {}), *from_arguments(args)]
    values = Values(given)
    kinds, other_kinds = _draft_kinds(values)
    draft = _source(values, "--spec-draft-hf", None, "--spec-draft-model")
    settings = _settings(values, drafts=bool(draft) or "draft-mtp" in kinds, kinds=kinds)
    return Command(
        model=_source(values, "--hf-repo", "--hf-file", "--model-url", "--model"),
        settings=settings,
        context=_context(values, settings),
        slots_given=(values.number("--parallel", least=-1) or -1) > 0,
        threads=_threads(values, "--threads"),
        batch_threads=_threads(values, "--threads-batch"),
        gpu_layers=_gpu_layers(values, "--gpu-layers"),
        devices=_devices(values, "--device"),
        split_mode=values.choice("--split-mode", ("none", "layer", "row", "tensor")) or "layer",
        main_gpu=values.number("--main-gpu", least=-1) or 0,
        tensor_split=_tensor_split(values),
        overrides=_overrides(values),
        fit=values.on_off("--fit") is not False,
        rpc=tuple(server for use in values.every("--rpc") for server in use.value.split(",")),
        cache_ram_given=values.last("--cache-ram") is not None,
        projector=_source(values, None, None, "--mmproj-url", "--mmproj") if _wants_projector(values) else None,
        projector_device=_projector_device(values),
        draft=draft,
        draft_devices=_draft_devices(values),
        mtp="draft-mtp" in kinds,
        loras=_loras(values),
        keys=overridden_keys([use for use in values.unread() if use.name == "--override-kv"]),
        extra_args=(*other_kinds, *passed_on(values.unread(), engine)),
        findings=tuple(dict.fromkeys((*spelling_findings(given, engine), *values.findings))),
    )


def _settings(values: Values, *, drafts: bool, kinds: Sequence[str]) -> Settings:
    slots = values.number("--parallel", least=-1, most=MOST_SLOTS)
    if slots == 0:
        raise InputError("--parallel: llama-server refuses 0. Give 1 or more, or leave it out.")
    automatic = slots is None or slots < 0
    batch = _or(values.number("--batch-size", least=1), BATCH)
    ubatch = _or(values.number("--ubatch-size"), UBATCH) or batch
    embeddings = values.switch("--embedding") or any(use.name == "--rerank" for use in values.unread())
    draft_tokens = _or(values.number("--spec-draft-n-max", "--draft-max"), DRAFT_TOKENS) if drafts else 0
    share = values.last("--moe-cache-cpu-share")
    if share and decimal(share, share.value) > 1:
        raise refusal(share, "is not between 0 and 1")
    values.every("--fit-target", "--fit-ctx")  # they mean nothing once the placement is written out
    return Settings(
        context=0,
        threads=0,
        batch_threads=0,
        n_parallel=AUTO_SLOTS if automatic else _or(slots, 1),
        unified_cache=values.switch("--kv-unified") or automatic,
        cache_k=values.choice("--cache-type-k", (*CACHE_TYPES, "iq4_nl")) or "f16",
        cache_v=values.choice("--cache-type-v", (*CACHE_TYPES, "iq4_nl")) or "f16",
        batch=min(batch, ubatch) if embeddings else batch,
        ubatch=ubatch,
        flash_attention=values.on_off("--flash-attn", auto=True),
        load_mode=_load_mode(values),
        numa=NumaPolicy(engine_mode=values.choice("--numa", ("distribute", "isolate", "numactl"))),
        moe_cache=(values.number("--moe-cache-mib") or 0) * MIB,
        moe_cpu_share=decimal(share, share.value) if share else 0.0,
        prompt_cache=_or(values.number("--cache-ram", least=-1), CACHE_RAM_MIB) * MIB,
        checkpoints=_or(values.number("--ctx-checkpoints"), CHECKPOINTS),
        swa_full=values.switch("--swa-full"),
        offload_cache=values.switch("--kv-offload", True),
        op_offload=values.switch("--op-offload", True),
        pinned=not values.switch("--no-host"),
        repack=values.switch("--repack", True),
        embeddings=embeddings,
        draft_tokens=draft_tokens,
        # common/common.h, need_n_rs_seq
        rollback_tokens=draft_tokens * any(kind.startswith("draft-") and kind != "draft-simple" for kind in kinds),
    )


def _or(number: int | None, default: int) -> int:
    return default if number is None else number


def _context(values: Values, settings: Settings) -> int | None:
    context = values.number("--ctx-size")
    per_slot = [use for use in values.unread() if use.name == "--kv-unified-per-slot"]
    if context is None and per_slot:
        return values.whole(per_slot[-1]) * settings.n_parallel or None
    return context


def _source(values: Values, repo_flag: str | None, file_flag: str | None, *path_flags: str) -> str | None:
    repo, file = (values.text(flag) if flag else None for flag in (repo_flag, file_flag))
    paths = [values.text(flag) for flag in path_flags]
    if repo:
        return f"{HUB}/{repo.partition(':')[0]}/resolve/main/{file}" if file else f"hf:{repo}"
    return next(filter(None, paths), None)


def _threads(values: Values, name: str) -> int | None:
    given = values.last(name)
    if given is None:
        return None
    return 0 if "nproc" in given.value else max(0, values.whole(given, least=-INT32))


def _gpu_layers(values: Values, name: str) -> int | None:
    word = values.text(name)
    layers = -1 if word in (None, "auto") else -2 if word == "all" else values.number(name, least=-INT32)
    return None if layers == -1 else layers


def _devices(values: Values, name: str) -> tuple[str, ...] | None:
    names = values.text(name)
    if names is None:
        return None
    return () if names == "none" else tuple(re.split("[,/]", names))  # llama-bench separates them with a slash


def _tensor_split(values: Values) -> tuple[float, ...]:
    given = values.last("--tensor-split")
    if given is None:
        return ()
    shares = tuple(decimal(given, share) for share in re.split("[,/]+", given.value.rstrip(",/")))
    if len(shares) > MOST_DEVICES:
        raise refusal(given, f"has more than {MOST_DEVICES} values")
    return shares


def _overrides(values: Values) -> tuple[Override, ...]:
    overrides: list[Override] = []
    for given in values.every("--override-tensor", "--cpu-moe", "--n-cpu-moe", "--n-cpu-ffn"):
        if given.name == "--override-tensor":
            overrides += [_override(given, entry) for entry in re.split(r",|(?<=[\w\]]);", given.value)]
        elif given.name == "--cpu-moe":
            overrides += [Override(EXPERTS_PATTERN, "CPU", given.spelling)] * given.positive
        else:
            pattern = EXPERTS_PATTERN if given.name == "--n-cpu-moe" else DENSE_PATTERN
            blocks, origin = values.whole(given, most=MOST_RULES), f"{given.spelling} {given.value}"
            overrides += [Override(rf"blk\.{block}{pattern}", "CPU", origin) for block in range(blocks)]
        if len(overrides) > MOST_RULES:
            raise InputError(f"The command has more than {MOST_RULES} tensor overrides, and llama-server aborts.")
    return tuple(overrides)


def _override(given: Given, entry: str) -> Override:
    pattern, has_buffer, buffer = entry.partition("=")
    if not has_buffer:
        raise InputError(
            f"{given.spelling}: {entry[:80]!r} is not PATTERN=DEVICE. The value is split at every comma, "
            "so a pattern cannot hold one."
        )
    return Override(portable_pattern(pattern), buffer, f"-ot {entry}")


def _load_mode(values: Values) -> str:
    mapped, locked, direct = values.last("--mmap"), values.switch("--mlock"), values.switch("--direct-io")
    if mode := values.choice("--load-mode", LOAD_MODES):
        return mode
    if direct:
        return "dio"
    if mapped and not mapped.positive:
        return "mlock" if locked else "none"
    return "mmap+mlock" if locked else "mmap" if mapped else "auto"


def _wants_projector(values: Values) -> bool:
    named = values.every("--mmproj", "--mmproj-url")
    wanted = values.switch("--mmproj-auto", True)
    if wanted and not named and values.last("--hf-repo"):
        message = "With -hf, llama-server also loads the repository's projector, if it has one. It is not counted."
        values.findings.append(warning(Code.NOT_COUNTED, message, "Name it with --mmproj, or add --no-mmproj."))
    return wanted


def _projector_device(values: Values) -> str | None:
    device = values.text("--mmproj-device")
    return device if values.switch("--mmproj-offload", True) else "none"


def _draft_kinds(values: Values) -> tuple[list[str], tuple[str, ...]]:
    """Return the values of `--spec-type`, and the flag again for those that the plan does not write itself."""
    kinds = [kind for use in values.every("--spec-type") for kind in use.value.split(",")]
    others = [kind for kind in kinds if kind not in ("none", "draft-mtp", "draft-simple")]
    if others:
        message = f"--spec-type {others[0][:40]} keeps logits for each token that it drafts. They are not counted."
        values.findings.append(warning(Code.NOT_COUNTED, message))
    return kinds, ("--spec-type", ",".join(others)) if others else ()


def _draft_devices(values: Values) -> tuple[str, ...] | None:
    devices = _devices(values, "--spec-draft-device")
    return () if _gpu_layers(values, "--spec-draft-ngl") == 0 else devices


def _loras(values: Values) -> tuple[str, ...]:
    files = []
    for given in values.every("--lora", "--lora-scaled"):
        entries = csv_row(given)
        if given.name == "--lora-scaled":
            message = "The commands shown here load each LoRA at scale 1, which takes the same memory."
            values.findings.append(warning(Code.LORA_SCALE_DROPPED, message, "Put your --lora-scaled back in."))
            entries = [entry.rpartition(":")[0] or entry for entry in entries]
        files += entries
    return tuple(files)
