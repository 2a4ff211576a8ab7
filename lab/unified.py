"""llama.cpp's `llama` program, which serves as `llama serve`. Its other commands are left out."""

import os
import subprocess
from pathlib import Path

from lab.build_engine import VERSION, build_folder, engine_source
from lab.cache import edition, made

_LEFT_OUT = ("cli", "completion", "bench", "batched_bench", "fit_params", "quantize", "perplexity", "download")


def unified_program() -> Path:
    """Return it, in a folder that has no llama-server."""
    return made(f"{VERSION}/unified-{edition(Path(__file__))}", _compile) / "llama"


def _compile(folder: Path) -> None:
    folder.mkdir()
    source, libraries, rest = engine_source(), build_folder() / "bin", folder / "left_out.cpp"
    commands = "".join(f"int llama_{name}(int, char **) {{ return 1; }}\n" for name in _LEFT_OUT)
    rest.write_text(f"{commands}const char * LICENSES[] = {{nullptr}};\n")
    includes = [f"-I{source / name}" for name in ("common", "include", "ggml/include")]
    linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama-server-impl", "-lllama-common", "-lllama"]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", *includes]
    subprocess.run([*compiler, source / "app/llama.cpp", rest, "-o", folder / "llama", *linked], check=True)
