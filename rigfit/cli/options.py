"""The options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from fit.hardware.rig import Rig
from fit.quantities import parse_context, parse_size
from fit.request import ALL_LAYERS, Goal, Request
from runtime.rigs.resolve import resolve_rig

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A GGUF file or folder, a URL, hf:owner/repo:quant, or example:NAME."),
]
LlamaServer = Annotated[
    str | None,
    typer.Option("--llama-server", metavar="PATH", help="The llama-server to use. Default: the one on PATH."),
]


def _rig(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Rig (default: this machine)")


def _request(flag: str, metavar: str | None, text: str, **limits: Any) -> Any:
    panel = "Request (what you leave unset, the planner chooses)"
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, **limits)


@dataclass(frozen=True)
class RigOptions:
    gpu: Annotated[
        list[str] | None, _rig("--gpu", "[Nx]NAME[:FREE]", 'Repeatable: 8xP40, "RTX 4090:23600MiB", none.')
    ] = None
    ram: Annotated[str | None, _rig("--ram", "SIZE", "RAM that may be used.")] = None
    ram_bandwidth: Annotated[str | None, _rig("--ram-bandwidth", "GBS", "Peak GB/s, or 2xDDR5-6000.")] = None
    rig_file: Annotated[str | None, _rig("--rig", "FILE", "A saved or hand-written rig.")] = None
    rpc: Annotated[list[str] | None, _rig("--rpc", "HOST:PORT", "Repeatable: a ggml-rpc-server to add.")] = None

    @property
    def given(self) -> bool:
        return self != RigOptions()

    def resolve(self, llama_server: str | None = None) -> Rig:
        return resolve_rig(
            gpus=self.gpu or (),
            ram=self.ram,
            ram_bandwidth=self.ram_bandwidth,
            rig_file=self.rig_file,
            rpc=self.rpc or (),
            llama_server=llama_server,
        )


@dataclass(frozen=True)
class RequestOptions:
    ctx: Annotated[str | None, _request("--ctx", "N|max", "Context per conversation, such as 32k.")] = None
    parallel: Annotated[int | None, _request("--parallel", "N", "Conversations at once. Default: 1.")] = None
    goal: Annotated[
        Goal | None, _request("--goal", None, "What to make fast. Default: chat.", case_sensitive=False)
    ] = None
    cache_type: Annotated[str | None, _request("--cache-type", "T", "KV cache type. Default: f16.")] = None
    ubatch: Annotated[int | None, _request("--ubatch", "N", "Prompt tokens computed at once.")] = None
    threads: Annotated[int | None, _request("--threads", "N", "CPU threads.")] = None
    moe_cache: Annotated[str | None, _request("--moe-cache", "SIZE", "VRAM for the expert cache; 0 for none.")] = None
    moe_hit_rate: Annotated[
        float | None, _request("--moe-hit-rate", "SHARE", "The expert cache's hit rate, 0 to 1, if you measured it.")
    ] = None
    cpu_moe: Annotated[bool, _request("--cpu-moe", None, "Keep all experts in RAM.")] = False
    n_cpu_moe: Annotated[int | None, _request("--n-cpu-moe", "N", "Keep the first N layers' experts in RAM.")] = None
    margin: Annotated[str | None, _request("--margin", "SIZE", "Left free on each GPU, in place of the allowance.")] = (
        None
    )
    cache_ram: Annotated[str | None, _request("--cache-ram", "SIZE", "RAM for saved conversations.")] = None
    mmproj: Annotated[str | None, _request("--mmproj", "FILE", "A vision or audio projector.")] = None
    draft: Annotated[str | None, _request("--draft", "MODEL", "A draft model for speculative decoding.")] = None
    mtp: Annotated[bool, _request("--mtp", None, "Draft with the model's own NextN layers.")] = False
    lora: Annotated[list[str] | None, _request("--lora", "FILE", "Repeatable: a LoRA adapter.")] = None
    allow_disk: Annotated[bool, _request("--allow-disk", None, "Page from disk what RAM cannot hold.")] = False
    no_verify: Annotated[bool, _request("--no-verify", None, "Estimate only: skip the engine's count.")] = False

    @property
    def given(self) -> bool:
        return self != RequestOptions()

    def resolve(self, base: Request | None = None) -> Request:
        """Return `base`, such as a preset's request, with the options that were given laid over it."""

        def size(text: str | None, flag: str) -> int | None:
            return None if text is None else parse_size(text, flag)

        given: dict[str, Any] = {
            "context": None if self.ctx is None else parse_context(self.ctx),
            "parallel": self.parallel,
            "goal": self.goal,
            "cache_type": self.cache_type and self.cache_type.lower(),
            "ubatch": self.ubatch,
            "threads": self.threads,
            "moe_cache": size(self.moe_cache, "--moe-cache"),
            "moe_hit_rate": self.moe_hit_rate,
            "cpu_moe": ALL_LAYERS if self.cpu_moe else self.n_cpu_moe,
            "margin": size(self.margin, "--margin"),
            "cache_ram": size(self.cache_ram, "--cache-ram"),
            "mmproj": self.mmproj,
            "draft": self.draft,
            "mtp": self.mtp or None,
            "loras": tuple(self.lora) if self.lora else None,
            "allow_disk": self.allow_disk or None,
            "verify": False if self.no_verify else None,
        }
        return dataclasses.replace(
            base or Request(), **{key: value for key, value in given.items() if value is not None}
        )


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options as one parameter. Typer sees the fields."""
    groups: dict[str, Any] = {}
    flat = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flat += [
                inspect.Parameter(field.name, parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
                for field in dataclasses.fields(parameter.annotation)
            ]
        else:
            flat.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def call(**values: Any) -> None:
        built = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **built)

    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call
