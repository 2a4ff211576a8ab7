"""A launch with what it costs: the result of planning, or of checking a command."""

from dataclasses import dataclass
from typing import Literal

from fit.findings import Finding
from fit.job import Job
from fit.launch import Launch
from fit.llamacpp.write_args import server_argv
from fit.memory.breakdown import DeviceMemory
from fit.speed.prediction import Speed

Way = Literal["cpu", "stream", "cache"]


@dataclass(frozen=True)
class ExpertWay:
    """One way to run the experts that are in RAM, and its modelled speed."""

    name: Way
    speed: Speed
    cache_bytes: int
    fits: bool
    chosen: bool


@dataclass(frozen=True)
class Plan:
    job: Job
    launch: Launch
    devices: tuple[DeviceMemory, ...]  # the GPUs in use, in launch order, then the host
    speed: Speed
    verified: bool  # the engine counted exactly this launch
    findings: tuple[Finding, ...] = ()
    conversations_in_ram: int = 0  # full-length conversations that the RAM tier holds
    expert_ways: tuple[ExpertWay, ...] = ()

    @property
    def shortfall_bytes(self) -> int:
        return sum(device.shortfall_bytes for device in self.devices)

    @property
    def fits(self) -> bool:
        return not self.shortfall_bytes

    @property
    def argv(self) -> list[str]:
        """llama-server's arguments, without the program."""
        return server_argv(self.job, self.launch)

    @property
    def env(self) -> dict[str, str]:
        return dict(self.job.rig.env)

    @property
    def prefix(self) -> list[str]:
        return list(self.launch.settings.numa.prefix)

    def to_dict(self) -> dict[str, object]:
        """Return what `rigfit plan --json` prints."""
        from fit.plan_json import plan_json

        return plan_json(self)
