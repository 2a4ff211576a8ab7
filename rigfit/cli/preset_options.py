"""The options with which `plan` saves a preset. Presets themselves are imported only when one is saved."""

import dataclasses
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from fit.llamacpp.sampling import Sampling
from fit.plan import Plan
from gguf_tools.errors import InputError


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Preset")


@dataclass(frozen=True)
class SaveOptions:
    save: Annotated[str | None, _option("--save", "NAME", "Keep the plan as a preset for run, serve and bench.")] = None
    force: Annotated[bool, _option("--force", None, "Replace a preset of that name.")] = False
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
        self._extra_flags()

    def store(self, plan: Plan, sampling: Sampling) -> Path:
        """Raise DoesNotFitError for a plan that does not fit."""
        from runtime.presets.store import save_preset

        launch = dataclasses.replace(plan.launch, extra_args=self._extra_flags())
        plan = dataclasses.replace(plan, launch=launch)
        return save_preset(self.save or "", plan, force=self.force, sampling=sampling)

    def _extra_flags(self) -> tuple[str, ...]:
        from runtime.presets.flags import check_extra_flags

        try:
            words = [word for text in self.extra or () for word in shlex.split(text)]
        except ValueError as error:
            raise InputError(f"--extra: {str(error).lower()}.") from None
        return check_extra_flags(words, "--extra")
