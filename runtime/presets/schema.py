"""The tables of a preset's file, and the values that each key takes. Keys are only ever added."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fit.llamacpp.read_args import LOAD_MODES, MOST_DEVICES, MOST_RULES, MOST_SLOTS
from fit.memory.kv_cache import CACHE_TYPES
from fit.quantities import MAX_CONTEXT, parse_context
from fit.request import ALL_LAYERS, Goal
from fit.units import MIB
from runtime.userfile import Lowered, Size, Table, read_by

MOST_LAYERS = 100_000


def _one_of(*choices: str) -> AfterValidator:
    def check(value: str) -> str:
        if value.strip().lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return value.strip().lower()

    return AfterValidator(check)


def _whole_mebibytes(size: int) -> int:
    if size % MIB:
        raise ValueError("must be a whole number of MiB")
    return size


def _text(value: str) -> str:
    if "\0" in value or not value.strip():
        raise ValueError("must not be empty or hold a NUL character")
    return value


_TOKENS = read_by(lambda text, what: parse_context(text))
Count = Annotated[int, Field(ge=1, le=MAX_CONTEXT)]
Few = Annotated[int, Field(ge=0, le=MOST_LAYERS)]
Threads = Annotated[int, Field(ge=1, le=4096)]
Slots = Annotated[int, Field(ge=1, le=MOST_SLOTS)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0)]
Text = Annotated[str, AfterValidator(_text)]
CacheType = Annotated[str, _one_of(*CACHE_TYPES)]
Mebibytes = Annotated[Size, AfterValidator(_whole_mebibytes)]


class ModelTable(Table):
    source: Text
    path: Text | None = None
    name: str = ""
    architecture: str = ""
    size: Size = 0
    fingerprint: str = ""


class RequestTable(Table):
    context: Annotated[int | Literal["max"], _TOKENS] | None = None
    parallel: Slots = 1
    goal: Annotated[Goal, Lowered] = Goal.CHAT
    cache_type: CacheType = "f16"
    ubatch: Count | None = None
    threads: Threads | None = None
    moe_cache: Size | None = None
    moe_hit_rate: Share | None = None
    cpu_moe: Annotated[int, Field(ge=0, le=ALL_LAYERS)] | None = None
    margin: Size | None = None
    cache_ram: Size | None = None
    allow_disk: bool = False
    verify: bool = True
    mmproj: Text | None = None
    draft: Text | None = None
    mtp: bool = False
    loras: tuple[Text, ...] = ()
    logits_all: bool = False


class PlacementTable(Table):
    devices: Annotated[tuple[Text, ...], Field(max_length=MOST_DEVICES)] = ()
    layers: tuple[Few, ...] = ()  # for each of `devices`
    host_layers: Few = 0
    rules: Annotated[tuple[Text, ...], Field(max_length=MOST_RULES)] = ()  # PATTERN=DEVICE


class NumaTable(Table):
    memory: Annotated[str, _one_of("default", "bind", "interleave")] = "default"
    nodes: tuple[Annotated[int, Field(ge=0, lt=1024)], ...] = ()
    engine_mode: Annotated[str, _one_of("distribute", "isolate", "numactl")] | None = None


class SettingsTable(Table):
    context: Annotated[Count, _TOKENS]
    threads: Threads
    batch_threads: Threads
    n_parallel: Slots = Field(1, alias="sequences")
    unified_cache: bool = False
    cache_k: CacheType = "f16"
    cache_v: CacheType = "f16"
    batch: Count = 2048
    ubatch: Count = 512
    flash_attention: bool | None = None
    load_mode: Annotated[str, _one_of(*LOAD_MODES)] = "mmap"
    numa: NumaTable = NumaTable()
    moe_cache: Mebibytes = 0
    moe_cpu_share: Share = 0.0
    prompt_cache: Mebibytes = 0
    checkpoints: Few = 0
    swa_full: bool = False
    offload_cache: bool = True
    op_offload: bool = True
    pinned: bool = True
    repack: bool = True
    embeddings: bool = False
    draft_tokens: Few = 0
    rollback_tokens: Few = 0
    draft_device: Text | None = None
    projector_device: Text | None = None


class SamplingTable(Table):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None


class DeviceTable(Table):
    name: Text
    description: str = ""
    free: Size
    weights: Size
    cache: Size
    compute: Size
    allowance: Size = 0
    paged: Size = 0
    other: dict[str, Size] = Field(default_factory=dict)


class OutcomeTable(Table):
    verified: bool = False
    engines: dict[str, str] = Field(default_factory=dict)
    conversations_in_ram: Annotated[int, Field(ge=0)] = 0
    depth: Annotated[int, Field(ge=0, le=MAX_CONTEXT)]
    decode_tps: tuple[Rate, Rate, Rate]  # low, likely, high
    prefill_tps: tuple[Rate, Rate, Rate]
    bottleneck: str = ""
    devices: Annotated[tuple[DeviceTable, ...], Field(min_length=1)]


class PresetFile(Table):
    format: int
    extra_flags: tuple[Annotated[str, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)], ...] = ()
    model: ModelTable
    sampling: SamplingTable = SamplingTable()
    request: RequestTable = RequestTable()
    placement: PlacementTable
    settings: SettingsTable
    rig: dict[str, Any]
    outcome: OutcomeTable
