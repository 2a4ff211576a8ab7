"""Time a plan for Kimi-K2.5 on eight P40s that build 7880 counts, beside that build's own `--fit`.

python -m scripts.bench_count

The cards are the lab's, so neither time has the seconds that a real driver takes to start. The plan pays those once
for each start of the program, and so their number is given too.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gguf_tools.skeleton import write_skeleton
from lab.stock import cuda_7880, stock_env
from runtime.engine.process import Program
from runtime.models.opening import open_model

_RUNS = 3
_CONTEXT = "32768"
_GOAL = 1 / 3


def plan_seconds(server: Path, model: Path, env: dict[str, str]) -> float:
    """Return the time of the whole command, with Python's start and the detection of the cards."""
    command = [sys.executable, "-m", "rigfit", "plan", str(model), "--llama-server", str(server), "--json"]
    command += ["--ram", "256GiB", "--ram-bandwidth", "77", "--threads", "16", "--ctx", _CONTEXT]
    start = time.perf_counter()
    plan = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    if plan["counted_by"] != "llama-server":
        sys.exit("The build did not count the plan.")
    return time.perf_counter() - start


def fit_seconds(server: Path, model: Path, env: dict[str, str]) -> float:
    """Return the time until the server has chosen its placement. It is stopped before it loads."""
    command = [str(server), "-m", str(model), "-c", _CONTEXT, "-np", "1", "--fit", "on", "--port", "0"]
    start = time.perf_counter()
    with Program(command, env, timeout_s=1800) as program:
        if not any("successfully fit params" in line for line in program.lines()):
            sys.exit("The build did not fit the model.")
        return time.perf_counter() - start


def starts_on_cards(server: Path, model: Path, env: dict[str, str]) -> int:
    """Return how often a plan starts the program with its cards visible."""
    log, noting = model.with_name("starts"), model.with_name("llama-server")
    noting.write_text(f'#!/bin/sh\necho "$1" >>"{log}"\nexec "{server}" "$@"\n')
    noting.chmod(0o755)
    plan_seconds(noting, model, env)
    return len([flag for flag in log.read_text().split() if flag not in ("--help", "--version")])


def main() -> None:
    server, env = cuda_7880(), dict(os.environ) | stock_env([("Tesla P40", 24297)] * 8)
    with tempfile.TemporaryDirectory() as folder:
        model = write_skeleton(open_model("example:kimi-k2.5"), Path(folder))
        pairs = [(plan_seconds(server, model, env), fit_seconds(server, model, env)) for _ in range(_RUNS)]
        starts = starts_on_cards(server, model, env)
    plan, fit = map(statistics.median, zip(*pairs, strict=True))
    print("| rigfit plan | Starts on the cards | --fit | Share |\n|--:|--:|--:|--:|")
    print(f"| {plan:.1f} s | {starts} | {fit:.1f} s | {plan / fit:.2f} |")
    sys.exit(plan / fit > _GOAL)


if __name__ == "__main__":
    main()
