"""ggml's own functions in a llama-cpp-python, which binds none of them."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

_FILE_NAMES = {"win32": ("{}.dll", "lib{}.dll"), "darwin": ("lib{}.dylib",)}.get(sys.platform, ("lib{}.so",))


class Ggml:
    """Call it with a function's name, its result type and its arguments. They are spread over two libraries."""

    def __init__(self, folder: Path) -> None:
        self._libraries = [_load(_file(folder, name)) for name in ("ggml-base", "ggml")]

    def __call__(self, name: str, result: Any, *arguments: object) -> Any:
        function = next(library[name] for library in self._libraries if hasattr(library, name))
        function.restype = result
        return function(*arguments)


def _file(folder: Path, name: str) -> Path:
    paths = [folder / pattern.format(name) for pattern in _FILE_NAMES]
    return next(filter(Path.exists, paths), paths[0])


if sys.platform == "win32":

    def _load(path: Path) -> ctypes.CDLL:
        """Look for what it needs where the bindings do (llama_cpp/_ctypes_extensions.py), PATH included."""
        toolkits = [Path(os.environ[name]) for name in ("CUDA_PATH", "HIP_PATH") if os.environ.get(name)]
        folders = [path.parent, *(toolkit / inner for toolkit in toolkits for inner in ("bin", "lib"))]
        for folder in filter(Path.is_dir, folders):
            os.add_dll_directory(str(folder))
            if str(folder) not in os.get_exec_path():
                os.environ["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])
        return ctypes.CDLL(str(path), winmode=0)

else:

    def _load(path: Path) -> ctypes.CDLL:
        return ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
