"""The tables of a preset's file, and the values that each key takes. Keys are only ever added.

[request], [settings] and [sampling] have their keys in the tables of options, settings and samplers, under fit/.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fit.llamacpp.read_args import MOST_DEVICES, MOST_RULES
from fit.quantities import MAX_CONTEXT
from runtime.userfile import Size, Table

MOST_LAYERS = 100_000


def _text(value: str) -> str:
    if "\0" in value or not value.strip():
        raise ValueError("must not be empty or hold a NUL character")
    return value


def _number_as_word(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


Layers = Annotated[int, Field(ge=0, le=MOST_LAYERS)]
Share = Annotated[int | float, Field(ge=0, le=2**60)]
Rate = Annotated[float, Field(gt=0)]
Text = Annotated[str, AfterValidator(_text)]
Word = Annotated[str, BeforeValidator(_number_as_word)]


class ModelTable(Table):
    source: Text
    path: Text | None = None
    name: str = ""
    architecture: str = ""
    size: Size = 0
    fingerprint: str = ""


class PlacementTable(Table):
    devices: Annotated[tuple[Text, ...], Field(max_length=MOST_DEVICES)] = ()
    layers: tuple[Layers, ...] = ()  # for each of `devices`
    host_layers: Layers = 0
    tensor_split: tuple[Share, ...] = ()  # `-ts`, where it is not `layers`
    rules: Annotated[tuple[Text, ...], Field(max_length=MOST_RULES)] = ()  # PATTERN=DEVICE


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
    counted_by: Literal["llama-server", "llama-cpp-python"] | None = None
    program: Text | None = None  # the llama-server that it was planned for
    fingerprint: str = ""  # of the launch that was counted
    engines: dict[str, str] = Field(default_factory=dict)
    conversations_in_ram: Annotated[int, Field(ge=0)] = 0
    depth: Annotated[int, Field(ge=0, le=MAX_CONTEXT)]
    decode_tps: tuple[Rate, Rate, Rate]  # low, likely, high
    prefill_tps: tuple[Rate, Rate, Rate]
    bottleneck: str = ""
    devices: Annotated[tuple[DeviceTable, ...], Field(min_length=1)]


class PresetFile(Table):
    format: int
    extra_flags: tuple[Word, ...] = ()
    model: ModelTable
    sampling: Any = Field(default_factory=dict)
    request: Any = Field(default_factory=dict)
    placement: PlacementTable
    settings: Any
    rig: dict[str, Any]
    outcome: OutcomeTable
