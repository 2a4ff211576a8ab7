"""The published runs in speed_data/, each as a model, a rig and a launch."""

import csv
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from fit.check.command_launch import launch_of
from fit.hardware.gpu_spec import describe_cards
from fit.hardware.rig import Host, Rig
from fit.launch import Launch
from fit.llamacpp.read_args import read_command
from fit.units import GIB
from gguf_tools import families
from gguf_tools.builder import build
from gguf_tools.model import Model, Role, Tensor, TensorType
from gguf_tools.types import type_named

DATA = Path(__file__).with_name("speed_data")
ANY_HOST = "51.2/8"  # for a run that is all on GPUs
CONTEXT = 65536


@dataclass(frozen=True, eq=False)
class Run:
    rig_name: str
    label: str
    model: Model
    rig: Rig
    launch: Launch
    depth: int
    decode_tps: float | None
    prefill_tps: float | None
    prompt: int
    prompt_depth: int
    published_gib: float | None


def _rows(name: str) -> list[dict[str, str]]:
    lines = (DATA / name).read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


def read_runs() -> list[Run]:
    return [_run(row) for row in _rows("runs.csv")]


def _run(row: dict[str, str]) -> Run:
    bandwidth, cores, *link = (row["ram"] or ANY_HOST).split("/")
    gpus = describe_cards(row["gpus"].split(";")).gpus
    gpus = tuple(replace(gpu, link_gbs=float(link[0])) for gpu in gpus) if link else gpus
    rig = Rig(gpus, Host(2048 * GIB, float(bandwidth), int(cores)))
    model = shaped_model(row["model"], row["types"])
    decode, prefill, gib = (float(row[key]) if row[key] else None for key in ("decode", "prefill", "gib"))
    return Run(
        rig_name=row["rig"],
        label=f"{row['gpus']}, {row['model']} {row['args']}".strip(),
        model=model,
        rig=rig,
        launch=launch_of(read_command(row["args"].split()), model, rig),
        depth=int(row["depth"]),
        decode_tps=decode,
        prefill_tps=prefill,
        prompt=int(row["prompt"] or 0),
        prompt_depth=int(row["prompt_depth"] or 0),
        published_gib=gib,
    )


@cache
def shaped_model(name: str, types: str) -> Model:
    """Build a model of shapes.csv, with the types of a row of runs.csv."""
    row = next(row for row in _rows("shapes.csv") if row["name"] == name)
    numbers: dict[str, Any] = {key: int(value) for key, value in row.items() if value.isdigit()}
    size = families.Size(context=CONTEXT, **numbers)
    blueprint = getattr(families, row["family"])(size)
    if size.experts and row["family"] == "gemma3":  # Gemma 4 has experts beside each dense feed-forward
        blueprint = replace(blueprint, shapes={**families.qwen3moe(size).shapes, **blueprint.shapes})
    model = build(blueprint, "F16", name)
    kinds = [type_named(kind) for kind in (types.split() * 4)[:4]]
    return replace(model, tensors=tuple(_quantized(tensor, model, *kinds) for tensor in model.tensors))


def _quantized(
    tensor: Tensor, model: Model, dense: TensorType, up: TensorType, down: TensorType, output: TensorType
) -> Tensor:
    if tensor.type.name == "F32":
        return tensor
    kind = dense
    if tensor.role is Role.OUTPUT or (tensor.role is Role.EMBEDDING and model.tied_output):
        kind = output
    elif tensor.role is (Role.EXPERT if model.expert_count else Role.FEED_FORWARD):
        kind = down if "down" in tensor.name else up
    return replace(tensor, type=kind, size=kind.row_bytes(tensor.elements))
