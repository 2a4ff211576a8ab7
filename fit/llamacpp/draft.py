"""The launch of a draft model or MTP context, as the server derives it (common/speculative.cpp)."""

from dataclasses import replace

from fit.hardware.rig import HOST
from fit.job import Job
from fit.launch import Launch
from fit.placement import Placement, split_layers

DRAFT_TOKENS = 3  # the default of --spec-draft-n-max (common/common.h)


def draft_launch(job: Job, launch: Launch) -> Launch:
    """It has the target's context length and ubatch, an f16 cache and no expert cache."""
    settings = replace(
        launch.settings,
        cache_k="f16",
        cache_v="f16",
        moe_cache=0,
        embeddings=False,
        draft_tokens=0,
        rollback_tokens=0,
    )
    if job.draft is None:
        return Launch(launch.placement, settings)
    count = len(job.draft.layers) + 1
    if device := settings.draft_device:
        return Launch(Placement(() if device == HOST else (device,), (device,) * count), settings)
    # It inherits the target's devices and `-ts`.
    devices, split = launch.placement.devices, launch.placement.tensor_split
    layer_devices = split_layers(count, devices, split) if any(split) else [(*devices, HOST)[0]] * count
    return Launch(Placement(devices, tuple(layer_devices)), settings)
