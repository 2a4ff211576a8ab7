"""Time `rigfit list` on 200 models beside one plan. Each model has Kimi-K2.5's header, and sparse weights.

python -m scripts.bench_list
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.bench_header import median_seconds, write_kimi

_MODELS_IN_EACH_STORE = 50
_RUNS = 5
_GOAL = 1.25  # times a plan's time


def fill_stores(home: Path, model: Path) -> dict[str, str]:
    """Return the variables that lead to four full stores. Their files are hard links, so the page cache is warm."""
    stores = {name: home / name for name in ("HF_HUB_CACHE", "LLAMA_CACHE", "OLLAMA_MODELS", "RIGFIT_HOME")}
    for number in range(_MODELS_IN_EACH_STORE):
        digest = f"{number:064x}"
        name = f"model{number}"
        repo = stores["HF_HUB_CACHE"] / f"models--acme--{name}"
        for path in (
            repo / "blobs" / digest,
            stores["LLAMA_CACHE"] / f"acme_{name}_{name}-Q2_K.gguf",
            stores["OLLAMA_MODELS"] / "blobs" / f"sha256-{digest}",
            home / ".lmstudio" / "models" / "acme" / name / f"{name}-Q2_K.gguf",
        ):
            _with_folder(path).hardlink_to(model)
        _with_folder(repo / "snapshots" / digest[:40] / f"{name}-Q2_K.gguf").symlink_to(repo / "blobs" / digest)
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
        manifest = stores["OLLAMA_MODELS"] / "manifests" / "registry.ollama.ai" / "library" / name / "latest"
        _with_folder(manifest).write_text(json.dumps({"layers": [layer]}))
    return {"HOME": str(home)} | {name: str(folder) for name, folder in stores.items()}


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _rigfit(arguments: list[str], variables: dict[str, str]) -> bytes:
    command = [sys.executable, "-m", "rigfit", *arguments, "--json"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, check=True).stdout


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "kimi.gguf")
        write_kimi(model)
        variables = fill_stores(Path(folder), model)
        plan = ["plan", str(model), "--gpu", "8xP40", "--ram", "400GB", "--ctx", "32k"]
        listed = len(json.loads(_rigfit(["list"], variables))["models"])
        verified = json.loads(_rigfit(plan, variables))["verified"]
        list_s = median_seconds(lambda: _rigfit(["list"], variables), _RUNS)
        plan_s = median_seconds(lambda: _rigfit(plan, variables), _RUNS)
    kind = "a verified" if verified else "an estimated"
    print(f"{listed} models in {list_s:.2f} s, {kind} plan in {plan_s:.2f} s: {list_s / plan_s:.2f} (goal: {_GOAL})")
    return 0 if listed == 4 * _MODELS_IN_EACH_STORE and list_s <= _GOAL * plan_s else 1


if __name__ == "__main__":
    sys.exit(main())
