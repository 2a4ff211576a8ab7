"""A plan in the terminal."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from fit.findings import Severity
from fit.hardware.rig import HOST
from fit.llamacpp.overrides import rule_effects
from fit.memory.breakdown import DeviceMemory
from fit.plan import Plan
from fit.quoting import Shell, ShellCommand, command_text
from fit.units import GIB, MIB, show_size
from gguf_tools.model import Role
from rigfit.views.console import console, plain, print_trimmed
from rigfit.views.findings import findings_list
from runtime.engine.llama_server import typed_command

# Each part of a bar has a glyph of its own, so that it reads without colour: in Unicode, and in ASCII.
_PARTS = (
    ("weights", "█#", "blue"),
    ("cache", "▓=", "green"),
    ("compute", "▒+", "yellow"),
    ("other", "░o", "magenta"),
    ("allowance", "~~", "dim"),
    ("free", "·.", "dim"),
)
_WAYS = {"cpu": "compute on the CPU", "stream": "stream over the link", "cache": "expert cache"}
_WIDEST = 110
SYSTEM_SHELL = Shell.POWERSHELL if os.name == "nt" else Shell.POSIX


def show_plan(
    plan: Plan,
    *,
    explain: bool = False,
    command: bool = True,
    stderr: bool = False,
    shell: Shell | None = None,
) -> None:
    out = console(stderr=stderr)
    out.width = min(out.width, _WIDEST)
    sections = [_headline(plan), _memory(plan, out), _placement(plan), _speed(plan)]
    if explain:
        sections += [_expert_ways(plan), _extras(plan)]
    if explain or not command:
        sections.append(_rules(plan))
    ranked = sorted(
        plan.findings,
        key=lambda finding: (finding.severity is not Severity.ERROR, not finding.code.startswith("remedy")),
    )
    sections.append(iter([findings_list(ranked)] if ranked else []))
    for index, section in enumerate(filter(None, map(list, sections))):
        if index:
            out.print()
        for renderable in section:
            print_trimmed(out, renderable)
    if command and plan.fits:
        out.print()
        out.print(shell_command(plan, out.width, shell or SYSTEM_SHELL), soft_wrap=True)


def shell_command(plan: Plan, width: int = 80, shell: Shell = SYSTEM_SHELL) -> str:
    """Return the plan's command, to paste into that shell."""
    wrapper = plan.prefix if shell is Shell.POSIX else ()  # numactl is Linux's
    start = (*wrapper, *typed_command(plan.job.engine))
    return command_text(ShellCommand(start, plan.argv, plan.env, plan.unset), shell, width)


def _headline(plan: Plan) -> Iterator[RenderableType]:
    model, settings = plan.job.model, plan.launch.settings
    yield Text.assemble((plain(model.name), "bold"), plain(f"  {model.architecture}, {show_size(model.size)}"))
    verdict = ("Fits", "bold green") if plan.fits else ("Does not fit", "bold red")
    basis = "counted by the engine" if plan.verified else "estimated"
    slots = f" × {settings.n_parallel}" if settings.streams > 1 else ""
    cache = "/".join(dict.fromkeys((settings.cache_k, settings.cache_v)))
    yield Text.assemble(
        verdict, f" ({basis}): context {settings.n_ctx_seq}{slots}, {cache} cache, ubatch {settings.ubatch}"
    )


def _sizes(use: DeviceMemory) -> tuple[int, ...]:
    held = use.weights_bytes - use.paged_bytes
    return held, use.cache_bytes, use.compute_bytes, use.extra_bytes, use.allowance_bytes, use.spare_bytes


def _memory(plan: Plan, out: Console) -> Iterator[RenderableType]:
    glyph = 1 if out.options.ascii_only else 0
    unit, label, digits = (GIB, "GiB", 1) if min(use.free_bytes for use in plan.devices) >= 6 * GIB else (MIB, "MiB", 0)
    rows = [[f"{size / unit:.{digits}f}" for size in _sizes(use)] for use in plan.devices]
    headings = [label, "", "weights", "cache", "compute", "other", "allow.", "free"]
    names = [plain(use.name) for use in plan.devices]
    figures = sum(max(map(len, column)) + 1 for column in zip(headings[2:], *rows, strict=True))
    width = max(8, out.width - figures - max(map(len, names)) - 3)
    table = Table(*headings, box=None, padding=(0, 1, 0, 0), pad_edge=False, header_style="bold")
    for column in table.columns[2:]:
        column.justify = "right"
    for use, name, row in zip(plan.devices, names, rows, strict=True):
        free = Text("short", "bold red") if use.shortfall_bytes else row[-1]
        table.add_row(name, _bar(use, width, glyph), *row[:-1], free)
    yield table
    yield Text("  ").join(Text.assemble((glyphs[glyph], style), f" {name}") for name, glyphs, style in _PARTS)


def _bar(use: DeviceMemory, width: int, glyph: int) -> Text:
    total = max(1, sum(_sizes(use)))
    edges = pairwise(round(width * running / total) for running in (0, *accumulate(_sizes(use))))
    return Text.assemble(
        *((part[1][glyph] * (end - start), part[2]) for part, (start, end) in zip(_PARTS, edges, strict=True))
    )


def _placement(plan: Plan) -> Iterator[RenderableType]:
    grid = Table.grid(padding=(0, 2))
    for use in plan.devices:
        grid.add_row(
            plain(use.name), plain(use.description), ", ".join(_contents(plan, use)) or "prompt processing only"
        )
    yield grid


def _contents(plan: Plan, use: DeviceMemory) -> Iterator[str]:
    model, placement = plan.job.model, plan.launch.placement
    if layers := [index for index, slot in enumerate(placement.layer_devices[:-1]) if slot == use.name]:
        yield f"layers {layers[0]}-{layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"
    if placement.layer_devices[-1] == use.name:
        yield "output"
    here, elsewhere = Counter[Role](), set()
    for tensor in model.tensors:
        if placement.device_of(tensor) == use.name:
            here[tensor.role] += tensor.size
        elif placement.home(tensor) == use.name:
            elsewhere.add(tensor.role)
    if here[Role.EMBEDDING]:
        yield "embeddings"
    if here[Role.EXPERT]:
        yield f"{show_size(here[Role.EXPERT])} of experts"
    if here[Role.FEED_FORWARD] and (not layers or Role.FEED_FORWARD in elsewhere):
        yield f"{show_size(here[Role.FEED_FORWARD])} of feed-forward weights"
    yield from (cost.name for cost in use.extras if cost.name in ("draft", "projector", "lora"))
    if use.name == HOST and plan.conversations_in_ram:
        yield f"{plan.conversations_in_ram} saved conversation{'s' * (plan.conversations_in_ram > 1)}"


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:.0f}" if tokens_per_second >= 10 else f"{tokens_per_second:.2g}"


def _speed(plan: Plan) -> Iterator[RenderableType]:
    if not plan.fits:
        return
    speed = plan.speed
    decode, prefill = ("-".join(map(_rate, bounds)) for bounds in (speed.decode_range, speed.prefill_range))
    drafts = "" if speed.acceptance is None else f", with {speed.acceptance:.0%} of drafts accepted"
    yield Text.assemble(
        "Decode ",
        (f"{decode} t/s", "bold"),
        ", prefill ",
        (f"{prefill} t/s", "bold"),
        f" (modelled, at depth {speed.depth}{drafts})",
    )
    yield Text(f"{plain(speed.bottleneck)}.")


def _table(*headings: str) -> Table:
    table = Table(*headings, box=None, pad_edge=False, header_style="bold")
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify = "right"
    return table


def _expert_ways(plan: Plan) -> Iterator[RenderableType]:
    table = _table("Experts in RAM (modelled)", "VRAM", "hit rate", "decode", "prefill", "")
    for way in plan.expert_ways:
        rate = "" if way.name != "cache" or way.speed.hit_rate is None else f"{way.speed.hit_rate:.0%}"
        note = "chosen" if way.chosen else "" if way.fits else "no room"
        speeds = f"{way.speed.decode_tps:.1f} t/s", f"{_rate(way.speed.prefill_tps)} t/s"
        table.add_row(_WAYS[way.name], show_size(way.cache_bytes) if way.cache_bytes else "", rate, *speeds, note)
    if table.rows:
        yield table


def _extras(plan: Plan) -> Iterator[RenderableType]:
    table = _table("Other memory", "device", "size")
    for use in plan.devices:
        for cost in use.extras:
            table.add_row(cost.name.replace("_", " "), plain(use.name), show_size(cost.size))
    if table.rows:
        yield table


def _rules(plan: Plan) -> Iterator[RenderableType]:
    rules, table = plan.launch.placement.rules, _table("Rule", "to", "tensors", "size")
    for rule, taken in zip(rules, rule_effects(plan.job.model, rules), strict=True):
        table.add_row(plain(rule.pattern), plain(rule.device), str(len(taken)), show_size(sum(t.size for t in taken)))
    if table.rows:
        yield table
