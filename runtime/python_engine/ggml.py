"""ggml's functions, in the libraries that llama-cpp-python has loaded."""

import sys
from pathlib import Path
from typing import Any

import llama_cpp

from runtime.engine.ggml import Ggml

if sys.platform == "win32":  # which does not find them through libllama
    ggml = Ggml(Path(llama_cpp.llama_cpp._base_path))
else:

    def ggml(name: str, result: Any, *arguments: object) -> Any:
        """A wheel has several copies of each library, and loading one by its file would give it a state of its own."""
        function = llama_cpp.llama_cpp._lib[name]
        function.restype = result
        return function(*arguments)
