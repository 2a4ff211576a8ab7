"""The options with which `plan` saves a preset. Presets themselves are imported only when one is saved."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fit.llamacpp.sampling import Sampling
from fit.plan import Plan
from gguf_tools.errors import InputError

if TYPE_CHECKING:
    from runtime.presets.preset import Preset


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Preset")


@dataclass(frozen=True)
class SaveOptions:
    save: Annotated[str | None, _option("--save", "NAME", "Keep the plan as a preset for run, serve and bench.")] = None
    force: Annotated[bool, _option("--force", None, "Write over a preset, keeping what no option names.")] = False
    extra: Annotated[
        list[str] | None, _option("--extra", "FLAGS", 'Repeatable: more llama-server flags, such as "--reasoning off".')
    ] = None

    def check(self, sampling: Sampling | None = None) -> None:
        """Refuse now what could not be saved after the planning."""
        if self.save is None:
            if sampling or self != SaveOptions():
                raise InputError("--force, --extra and the sampling options belong to a preset: add --save NAME.")
            return
        from runtime.presets.folder import name_taken, path_for

        if path_for(self.save).exists() and not self.force:
            raise name_taken(self.save)
        self.extra_flags()

    def store(self, plan: Plan, sampling: Sampling, edited: "Preset | None" = None) -> Path:
        """Save it with all that no option names of the `edited` preset, or of one that it replaces for the same model.

        Raise DoesNotFitError for a plan that does not fit.
        """
        from runtime.presets.replanning import with_extra_flags
        from runtime.presets.store import save_preset

        earlier = edited or self._replaced(plan)
        plan = with_extra_flags(plan, earlier.launch.extra_args if earlier else (), self.extra_flags())
        sampling = {**earlier.sampling, **sampling} if earlier else sampling
        edits = edited.path if edited else None
        return save_preset(self.save or "", plan, force=self.force, sampling=sampling, edits=edits)

    def _replaced(self, plan: Plan) -> "Preset | None":
        """Sampling and flags suit a model in any quant, but not another model."""
        from runtime.presets.store import open_preset

        try:
            preset = open_preset(self.save or "") if self.force else None
        except InputError:
            return None
        model = plan.job.model
        same = preset and preset.model.name == model.name and preset.model.architecture == model.architecture
        return preset if same else None

    def extra_flags(self) -> tuple[str, ...]:
        from runtime.presets.flags import check_extra_flags

        try:
            words = [word for text in self.extra or () for word in shlex.split(text)]
        except ValueError as error:
            raise InputError(f"--extra: {str(error).lower()}.") from None
        return check_extra_flags(words, "--extra")
