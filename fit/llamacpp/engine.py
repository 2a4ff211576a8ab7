"""Which llama.cpp will run a plan, and what it can do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    """The default is a llama-server of the pinned version.

    Only this class reads a behaviour from a flag or a version.
    """

    python: bool = False  # llama-cpp-python, through `rigfit.load`; else llama-server
    flags: frozenset[str] | None = None  # those in that llama-server's `--help`; None: the pinned engine's
    version: str = ""
    program: str | None = None  # the llama-server's path, if there is one on this machine

    def knows(self, flag: str) -> bool:
        """Return whether the flag may be given to it."""
        return self.flags is None or flag in self.flags

    @property
    def has_expert_cache(self) -> bool:
        return self.knows("--moe-cache-mib")

    @property
    def places_projector(self) -> bool:
        """Whether a projector can go to another card than the first."""
        return self.knows("--mmproj-device")

    @property
    def restricts_origins(self) -> bool:
        """Whether it can refuse web pages of other origins."""
        return self.knows("--cors-origins")

    @property
    def is_older(self) -> bool:
        """Whether it is from before `--load-mode`, as builds up to 9222 are."""
        return not self.knows("--load-mode")

    @property
    def limits_outputs(self) -> bool:
        """Whether it sets `n_outputs_max`. No flag shows that, and older builds do not."""
        return not self.is_older

    @property
    def evicts_before_saving(self) -> bool:
        """Older builds check the prompt cache's limit only after saving a conversation (llama.cpp issue 21690)."""
        return not self.is_older
