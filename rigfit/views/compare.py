"""One table of candidates, and the recommendation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath

from rich.table import Table
from rich.text import Text

from fit.codes import Code
from fit.compare import Compared, Comparison
from fit.findings import Finding, Severity
from fit.units import show_size
from gguf_tools.model import Origin
from gguf_tools.shards import stem
from gguf_tools.summary import bits_per_weight, parameters, quant_name
from rigfit.views.console import console, plain, print_trimmed
from rigfit.views.findings import findings_list


@contextmanager
def planning_status() -> Iterator[Callable[[str], None]]:
    with console(stderr=True).status("Listing the models") as status:
        yield lambda source: status.update(Text(f"Planning {plain(source)}"))


def show_comparison(comparison: Comparison) -> None:
    out, best = console(), comparison.recommended
    table = Table(box=None, pad_edge=False)
    table.add_column("Model", overflow="fold", vertical="top")
    for heading in ("Size", "Bits/\nweight", "Fits", "Largest\ncontext", "Decode\ntok/s", "Prefill\ntok/s"):
        table.add_column(heading, justify="right", no_wrap=True)
    for label, candidate in zip(_labels(comparison.candidates), comparison.candidates, strict=True):
        table.add_row(plain(label), *_cells(candidate), style="bold" if candidate is best else None)
    print_trimmed(out, table)
    out.print()
    if best is None:
        out.print(Text("None fits.", style="bold red"), "For what would help, run `rigfit plan` on the smallest:")
        out.print(plain(comparison.candidates[0].source), soft_wrap=True)
    else:
        out.print(Text("Recommended:", style="bold green"), plain(best.source), soft_wrap=True)
        out.print(_reason(comparison, best))
    if faster := comparison.faster:
        out.print(Text("Faster:", style="bold"), plain(faster.source), soft_wrap=True)
    out.print("", findings_list(_notes(comparison)))


def _labels(candidates: Sequence[Compared]) -> list[str]:
    """The shortest names that tell the rows apart."""
    models = [candidate.plan.job.model for candidate in candidates]
    quants = [quant_name(model) for model in models] if len(set(map(parameters, models))) == 1 else []
    files = [stem(PurePath(model.path).name) for model in models]
    distinct = (names for names in (quants, files) if len(set(names)) == len(models))
    return next(distinct, [candidate.source for candidate in candidates])


def _cells(candidate: Compared) -> tuple[str | Text, ...]:
    plan = candidate.plan
    paged = any(device.paged_bytes for device in plan.devices)
    yes = Text("from disk", "yellow") if paged else Text("yes", "green")
    return (
        show_size(candidate.size),
        f"{bits_per_weight(plan.job.model):.2f}",
        yes if plan.fits else Text(f"{show_size(candidate.shortfall)} short", "red"),
        f"{candidate.largest_context:,}" if candidate.largest_context else "-",
        f"{plan.speed.decode_tps:.1f}" if plan.fits else "-",
        f"{plan.speed.prefill_tps:.0f}" if plan.fits else "-",
    )


def _reason(comparison: Comparison, best: Compared) -> str:
    larger = [each for each in comparison.candidates if each.plan.fits and each.size > best.size]
    why = "A larger one would cost more speed than it is worth." if larger else "It is the largest that fits."
    return f"{why} Planned with {best.plan.launch.settings.n_ctx_seq:,} tokens of context."


def _notes(comparison: Comparison) -> list[Finding]:
    plans = [candidate.plan for candidate in comparison.candidates]
    deciding = [plan for plan in plans if plan.fits] or plans
    counted = "counted by the engine" if all(plan.verified for plan in deciding) else "estimated"
    notes = [Finding(Code.BASIS, f"Memory is {counted}. Speeds are modelled, not measured.")]
    if any(plan.job.model.origin is Origin.EXAMPLE for plan in plans):
        notes.append(
            Finding(Code.EXAMPLE_MODEL, "Examples are generated from published shapes; real quants differ a little.")
        )
    if best := comparison.recommended:
        notes += [finding for finding in best.plan.findings if finding.severity is not Severity.NOTE]
    return [*notes, *comparison.skipped]
