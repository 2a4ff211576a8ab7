"""Which device computes prompts for weights in RAM (ggml-backend.cpp, ggml_backend_sched_backend_id_from_cur)."""

from collections.abc import Iterable

from fit.hardware.rig import HOST, Rig
from fit.launch import Settings
from fit.llamacpp.limits import OFFLOAD_MIN_BATCH


def offload_min_batch(settings: Settings) -> int:
    """Return the fewest tokens for which weights in RAM are uploaded to a card."""
    return settings.op_offload_min_batch or OFFLOAD_MIN_BATCH


def prompt_device(rig: Rig, devices: Iterable[str], settings: Settings, tokens: float) -> str:
    """Return the device that multiplies a ubatch of this many tokens by weights in RAM: a card, or HOST."""
    if not settings.op_offload or tokens < offload_min_batch(settings):
        return HOST
    return rig.prefill_gpu(devices) or HOST
