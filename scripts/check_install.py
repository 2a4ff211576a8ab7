"""Check that rigfit works when it is installed, away from the checkout: python -m scripts.check_install

It tries a wheel of the working tree and `pip install git+file://` of the last commit, each in a new environment:
first with no engine, then with a stock llama-server alone, and then with llama-cpp-python.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from lab import built
from lab.build_engine import build_folder

PACKAGES = ("rigfit", "runtime", "fit", "gguf_tools")


def require(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def run(folder: Path, *command: str | Path, status: int = 0, **env: str) -> subprocess.CompletedProcess[str]:
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    clean |= {"RIGFIT_HOME": str(folder / "home"), **env}
    done = subprocess.run(command, cwd=folder, env=clean, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"FAILED with {done.returncode}: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done


def build_wheel(folder: Path) -> Path:
    run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, built.ROOT)
    wheel = next(folder.glob("rigfit-*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    tracked = run(built.ROOT, "git", "ls-files", *PACKAGES).stdout.split()
    missing = {*tracked, *(f"{package}/py.typed" for package in PACKAGES)} - packed
    require(not missing, f"the wheel has py.typed and all data files {sorted(missing) or ''}")
    return wheel


def check_installed(folder: Path, location: str) -> None:
    print(f"-- {location}")
    venv.create(folder, with_pip=True)
    pip, rigfit = folder / "bin" / "pip", folder / "bin" / "rigfit"
    ask = (
        "run",
        built.real_model("smollm"),
        "--ctx",
        "512",
        "--temperature",
        "0",
        "--prompt",
        "What is the capital of France?",
    )

    run(folder, pip, "install", location)
    require(run(folder, rigfit, "--version").stdout.startswith("rigfit "), "--version answers")
    plan = json.loads(
        run(folder, rigfit, "plan", "example:kimi-k2.5", "--gpu", "8xP40", "--ram", "256GB", "--json").stdout
    )
    require(plan["fits"] and not plan["verified"], "without the engine, plan gives an estimate")
    advice = run(folder, rigfit, *ask, status=1).stderr
    require(0 <= advice.find("llama.app") < advice.find("pip install"), "without one, run offers a prebuilt one first")

    stock = f"{built.OLD_LLAMA_SERVER.parent}{os.pathsep}{os.environ['PATH']}"
    plan = json.loads(run(folder, rigfit, "plan", built.real_model("smollm"), "--json", PATH=stock).stdout)
    require(plan["verified"], "with a stock llama-server alone, plan is verified")
    require(plan["counted_by"] == "llama-server", "and that program counted it")
    require("Paris" in run(folder, rigfit, *ask, PATH=stock).stdout, "with a stock llama-server alone, run answers")

    # The engine's wheel is offered so that pip need not compile it again.
    run(folder, pip, "install", "--find-links", build_folder(), "rigfit[engine]")
    require("Paris" in run(folder, rigfit, *ask).stdout, "with the engine, run answers")
    imports = run(folder, rigfit, "--help", PYTHONPROFILEIMPORTTIME="1").stderr
    require("rigfit.cli" in imports and "llama_cpp" not in imports, "--help does not import the engine")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        check_installed(folder / "from-wheel", build_wheel(folder).as_uri())
        check_installed(folder / "from-git", f"git+{built.ROOT.as_uri()}")


if __name__ == "__main__":
    main()
