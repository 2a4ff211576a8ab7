"""Timing a workload on either engine. Each runs in its own process, loaded with the plan's whole context."""

import dataclasses
import json
import os
import time
from pathlib import Path

import psutil

from fit.plan import Plan
from gguf_tools.errors import EngineError
from runtime.bench.workload import BenchWork, Measurement, filled, long_enough, steady_rate
from runtime.rigs.rpc import require_workers
from runtime.serve.child import Child
from runtime.serve.client import client_for, events_in, explained
from runtime.serve.endpoint import Endpoint, private_endpoint
from runtime.serve.engines import Service
from runtime.serve.handover import python_process
from runtime.serve.server import some_tokens, started

RESULT_MARK = "rigfit-measurement "

Result = tuple[BenchWork, Measurement]  # the work as it was done, and its speed


def measure(plan: Plan, program: Path | None, work: BenchWork, deadline: float | None = None) -> Result:
    """Raise TimeoutError if `time.monotonic()` passes the deadline first."""
    return _on_llama_server(plan, program, work, deadline) if program else _on_python(plan, work, deadline)


def _left(deadline: float | None) -> float | None:
    if deadline is not None and time.monotonic() >= deadline:
        raise TimeoutError
    return deadline and max(0.001, deadline - time.monotonic())


def _on_python(plan: Plan, work: BenchWork, deadline: float | None) -> Result:
    require_workers(plan.job.rig, plan.launch.placement)
    lines: list[str] = []
    with Child(python_process("runtime.bench.worker", plan, dataclasses.asdict(work)), lines.append) as child:
        if child.wait(_left(deadline)) is None:
            raise TimeoutError
        results = [line.partition(RESULT_MARK)[2] for line in lines if RESULT_MARK in line]
        if not results:
            raise child.failure()
    done, speeds = json.loads(results[0])
    return BenchWork(**done), Measurement(**speeds)


def _on_llama_server(plan: Plan, program: Path, work: BenchWork, deadline: float | None) -> Result:
    # A preset's extra flags may cap a reply or turn prompt reuse off, and none bears on speed.
    plan = dataclasses.replace(plan, launch=dataclasses.replace(plan.launch, extra_args=()))
    service = Service(program, private_endpoint())
    with started(plan, service, lambda line: None, deadline) as child, explained(child):
        return _time_server(service.endpoint, some_tokens(plan, work.depth + work.prompt), work, deadline)


def _time_server(endpoint: Endpoint, tokens: list[int], work: BenchWork, deadline: float | None) -> Result:
    """Read llama-server's own timings, which come with each token."""
    common = {"cache_prompt": True, "id_slot": 0, "seed": 0, "ignore_eos": True}
    seconds: dict[int, float] = {}
    with client_for(endpoint) as client:

        def fill(_: int, last: int) -> None:
            request = {**common, "prompt": tokens[:last], "n_predict": 1}
            client.post("/completion", json=request, timeout=_left(deadline)).raise_for_status()

        work = filled(work, fill)
        prompt = tokens[: work.depth + work.prompt]
        timed = {**common, "prompt": prompt, "n_predict": work.reply, "stream": True, "timings_per_token": True}
        with client.stream("POST", "/completion", json=timed, timeout=_left(deadline)) as response:
            for event in events_in(response):
                _left(deadline)
                if timings := event.get("timings"):
                    seconds[timings["predicted_n"]] = timings["predicted_ms"] / 1000
                    prefill_tps = timings["prompt_per_second"]
                if long_enough(list(seconds.items())):
                    break
    if len(seconds) < 2:
        raise EngineError("llama-server gave too few tokens to time.")
    return work, Measurement(steady_rate(list(seconds.items())), prefill_tps)


def cpu_seconds_of_others() -> float:
    """Return the CPU time that everything but this process and its finished children has had so far."""
    machine, own = psutil.cpu_times(), os.times()
    busy = machine.user + machine.system + getattr(machine, "nice", 0.0)
    return busy - (own.user + own.system + own.children_user + own.children_system)
