"""What `rigfit bench` measured, kept per rig so that later plans use it.

A calibration is a JSON file in calibrations/, in the data folder. Deleting it undoes it.

- `format`: 1.
- `hardware`: the `gpus`, `cores`, `numa_nodes` and `ram_bandwidth_gbs` of the rigs that it applies to.
- `measured_with`: the model's name.
- `ratios`: real time over modelled time, as `cpu_decode`, `cpu_prefill`, `gpu_decode` and `gpu_prefill`. One run cannot
  tell the CPU's error from the GPUs', so most of the correction goes to the side that takes most of the time.

None is stored when the speed depends on the text or on other hardware: with drafting, the expert cache, RPC workers or
paging from disk. Nor is a shortfall that was measured while other programs kept the cores busy.
"""

import hashlib
import json
from pathlib import Path

from fit.hardware.rig import Calibration, Rig
from gguf_tools.atomic import write_atomically
from runtime.paths import data_folder

FORMAT = 1
# Past these, a ratio of real to modelled time tells of a fault (paging, a busy machine) and not of the hardware.
LEAST_RATIO, GREATEST_RATIO = 0.02, 50.0


def _hardware(rig: Rig) -> dict[str, object]:
    """Return the figures that the speed model starts from. Free memory changes by the minute, so it is left out."""
    return {
        "gpus": sorted(gpu.card.name for gpu in rig.gpus if not gpu.remote),
        "cores": rig.host.cores,
        "numa_nodes": max(1, len(rig.host.nodes)),
        "ram_bandwidth_gbs": f"{rig.host.bandwidth_gbs:.1f}",
    }


def calibration_path(rig: Rig) -> Path:
    key = hashlib.sha256(json.dumps(_hardware(rig), sort_keys=True).encode()).hexdigest()[:16]
    return data_folder() / "calibrations" / f"{key}.json"


def stored_calibration(rig: Rig) -> Calibration | None:
    """Return None if there is none that can be used: a damaged file must not stop a plan."""
    try:
        stored = json.loads(calibration_path(rig).read_bytes())
        ratios = stored["ratios"]
        calibration = Calibration(
            cpu_decode=float(ratios["cpu_decode"]),
            cpu_prefill=float(ratios["cpu_prefill"]),
            gpu_decode=float(ratios["gpu_decode"]),
            gpu_prefill=float(ratios["gpu_prefill"]),
        )
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    plausible = all(LEAST_RATIO <= ratio <= GREATEST_RATIO for ratio in _ratios(calibration).values())
    return calibration if plausible and stored.get("format") == FORMAT else None


def _ratios(calibration: Calibration) -> dict[str, float]:
    """Return the ratios under their stored keys."""
    return {
        "cpu_decode": calibration.cpu_decode,
        "cpu_prefill": calibration.cpu_prefill,
        "gpu_decode": calibration.gpu_decode,
        "gpu_prefill": calibration.gpu_prefill,
    }


def store_calibration(rig: Rig, calibration: Calibration, model_name: str) -> Path:
    stored = {
        "format": FORMAT,
        "hardware": _hardware(rig),
        "measured_with": model_name,
        "ratios": _ratios(calibration),
    }
    path = calibration_path(rig)
    write_atomically(path, (json.dumps(stored, indent=2) + "\n").encode())
    return path
