"""A stack as JSON. Keys are only ever added (docs/json.md)."""

from fit.plan_json import FORMAT, device_json
from fit.stack import Stack


def stack_json(stack: Stack) -> dict[str, object]:
    """Return what `--json` prints for several models. The totals name each card as the rig does.

    - `fits`, `verified`: of all the models together.
    - `models`: each one's plan, with its `name`.
    - `devices`: the totals.
    """
    return {
        "format": FORMAT,
        "fits": stack.fits,
        "verified": stack.verified,
        "models": [{"name": member.name, **member.plan.to_dict()} for member in stack.members],
        "devices": [device_json(device, _layers_on(stack, device.name)) for device in stack.devices],
        "findings": [finding.to_dict() for finding in stack.findings],
    }


def _layers_on(stack: Stack, device: str) -> int:
    layers = 0
    for member in stack.members:
        if memory := member.memory_on(device):
            layers += member.plan.launch.placement.layer_devices[:-1].count(memory.name)
    return layers
