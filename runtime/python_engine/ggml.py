"""ggml's functions, in the libraries that llama-cpp-python has loaded. Windows does not find them through libllama."""

from pathlib import Path

import llama_cpp

from runtime.engine.ggml import Ggml

ggml = Ggml(Path(llama_cpp.llama_cpp._base_path))
