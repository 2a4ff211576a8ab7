"""Which device runs each step, and what is copied to it first (ggml-backend.cpp, ggml_backend_sched_split_graph)."""

from collections.abc import Iterator, Sequence

from fit.hardware.rig import HOST
from fit.memory.graph_replay.builder import Node, Step


def _spread(devices: Sequence[str | None], *, from_host: bool) -> Iterator[str | None]:
    current = None
    for device in devices:
        if device:
            current = device if from_host or device != HOST else None
        yield device or current


def _devices(steps: Sequence[Step]) -> list[str]:
    """A step without weights joins the card before it, or else the one after it, and the CPU only for lack of both."""
    devices = [step.device for step in steps]
    for from_host in (False, True):
        for _ in range(2):
            devices = list(_spread(devices, from_host=from_host))[::-1]
    return [device or HOST for device in devices]


def schedule(steps: Sequence[Step]) -> tuple[list[Step], set[Node]]:
    """Return the steps with their devices, each split led by the copies of its inputs; and those copies."""
    ordered: list[Step] = []
    split: list[Step] = []
    places: dict[Node, str] = {}
    copies: dict[tuple[Node, str], Node] = {}
    for step, device in zip(steps, _devices(steps), strict=True):
        # Each uploaded weight starts a split, so that it can take the place of the one before.
        if split and (split[0].device != device or any(one.is_weight and one.home != device for one in step.inputs)):
            ordered += split
            split = []
        inputs = []
        for value in step.inputs:
            if (value.home or places[value.base or value]) == device:
                inputs.append(value)
                continue
            if (value, device) not in copies:
                copies[value, device] = Node(value.size)
                ordered.append(Step(copies[value, device], (value,), device, in_place=False))
            inputs.append(copies[value, device])
        places[step.result] = device
        split.append(Step(step.result, tuple(inputs), device, step.in_place))
    return ordered + split, set(copies.values())
