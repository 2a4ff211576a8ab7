"""Which llama-cpp-python is installed, found without importing it."""

import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

TESTED_VERSIONS = ("0.3.38",)


@dataclass(frozen=True)
class Bindings:
    version: str
    library_folder: Path

    @property
    def tested(self) -> bool:
        return self.version in TESTED_VERSIONS


def find_bindings() -> Bindings | None:
    try:
        spec = importlib.util.find_spec("llama_cpp")
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    init = Path(spec.origin)
    version = re.search(r'__version__ = "([^"]+)"', init.read_text(encoding="utf-8", errors="replace"))
    # The bindings honour this variable too (llama_cpp/llama_cpp.py).
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or init.parent / "lib")
    return Bindings(version[1] if version else "unknown", folder)
