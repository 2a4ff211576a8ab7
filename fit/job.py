"""All that the planner is given."""

from dataclasses import dataclass, field

from fit.hardware.rig import Rig
from fit.launch import Settings
from fit.request import Request
from gguf_tools.model import Model


@dataclass(frozen=True)
class Target:
    """The program that will run the plan."""

    python: bool = False  # llama-cpp-python, through `rigfit.load`; else llama-server
    flags: frozenset[str] | None = None  # those in that llama-server's `--help`; None: the pinned engine's
    version: str = ""

    def knows(self, flag: str) -> bool:
        return self.flags is None or flag in self.flags

    @property
    def limits_outputs(self) -> bool:
        """Whether it sets `n_outputs_max`. No flag shows that, but builds without it also lack `--load-mode`."""
        return self.knows("--load-mode")


@dataclass(frozen=True)
class Job:
    model: Model
    rig: Rig
    request: Request = field(default_factory=Request)
    target: Target = Target()
    projector: Model | None = None
    draft: Model | None = None
    adapters: tuple[Model, ...] = ()

    def outputs(self, settings: Settings) -> int:
        """Return the engine's `n_outputs_max`: for how many tokens of a batch it keeps logits."""
        if self.request.logits_all or settings.embeddings or not self.target.limits_outputs:
            return min(settings.batch, settings.context)
        return min(settings.batch, settings.sequences * (1 + settings.draft_tokens))
