"""A short-lived process that prints the engine's devices as JSON, so that no GPU context outlives the question."""

import ctypes
import json
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p
from pathlib import Path

from runtime.engine.dryrun.abi import DeviceProperties
from runtime.engine.ggml import Ggml

_GPU, _INTEGRATED_GPU = 1, 2  # ggml-backend.h, ggml_backend_dev_type


def _text(address: int | None) -> str | None:
    return ctypes.string_at(address).decode(errors="replace") if address else None


def _device(ggml: Ggml, index: int) -> dict[str, object] | None:
    room = ctypes.create_string_buffer(1024)  # a newer engine's struct may be longer
    ggml("ggml_backend_dev_get_props", None, c_void_p(ggml("ggml_backend_dev_get", c_void_p, c_size_t(index))), room)
    found = DeviceProperties.from_buffer(room)
    if found.type not in (_GPU, _INTEGRATED_GPU):
        return None
    return {
        "name": _text(found.name),
        "description": _text(found.description) or "GPU",
        "total_bytes": found.memory_total,
        "free_bytes": found.memory_free,
        "pci_address": _text(found.device_id),
        "integrated": found.type == _INTEGRATED_GPU,
    }


def _backend(ggml: Ggml, index: int) -> tuple[str, dict[str, str]]:
    registry = c_void_p(ggml("ggml_backend_reg_get", c_void_p, c_size_t(index)))
    features: dict[str, str] = {}
    if address := ggml("ggml_backend_reg_get_proc_address", c_void_p, registry, b"ggml_backend_get_features"):
        pairs = CFUNCTYPE(POINTER(c_char_p), c_void_p)(address)(registry)
        at = 0
        while pairs[at]:
            features[pairs[at].decode()] = pairs[at + 1].decode()
            at += 2
    return ggml("ggml_backend_reg_name", c_char_p, registry).decode(), features


def main(folder: Path) -> None:
    ggml = Ggml(folder)
    if not ggml("ggml_backend_reg_count", c_size_t):  # a build whose backends are separate files
        ggml("ggml_backend_load_all_from_path", None, os.fsencode(folder))
    elif path := os.environ.get("GGML_BACKEND_PATH"):
        ggml("ggml_backend_load", c_void_p, os.fsencode(path))
    devices = [_device(ggml, index) for index in range(ggml("ggml_backend_dev_count", c_size_t))]
    backends = dict(_backend(ggml, index) for index in range(ggml("ggml_backend_reg_count", c_size_t)))
    sys.stdout.write("\n" + json.dumps({"devices": [device for device in devices if device], "backends": backends}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
