"""How each engine is started on a plan."""

import importlib.util
import json
import os
import shutil
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from fit.codes import Code
from fit.findings import Finding, warning
from fit.llamacpp.engine import Engine
from fit.plan import Plan
from gguf_tools.errors import EngineError, InputError
from runtime.engine.bindings import find_bindings
from runtime.engine.llama_server import find_llama_server, read_engine
from runtime.presets.export import with_sampling
from runtime.presets.preset import preset_of
from runtime.python_engine.load import Save, require_engine
from runtime.rigs.resolve import resolve_rig
from runtime.serve.child import ProcessSpec
from runtime.serve.endpoint import Endpoint
from runtime.serve.inherited import clean_environment, without_keys

_ROOT = Path(__file__).resolve().parents[2]
_PYTHON_SERVER_NEEDS = ("fastapi", "uvicorn", "sse_starlette", "starlette_context", "pydantic_settings")


class EngineChoice(StrEnum):
    AUTO = "auto"
    PYTHON = "python"
    LLAMA_SERVER = "llama-server"


@dataclass(frozen=True)
class Service:
    """What a server is asked for, besides the plan."""

    program: Path | None  # llama-server; None for llama-cpp-python's server
    endpoint: Endpoint
    alias: str | None = None  # the model's name for clients; by default its file's
    sampling: Mapping[str, float | int] = field(default_factory=dict)
    flags: tuple[str, ...] = ()  # for llama-server, as the user typed them
    save: Save = "lazy"  # when the Python engine saves a conversation to RAM


def choose_program(choice: EngineChoice, llama_server: str | None) -> Path | None:
    """Return the llama-server to use, or None for the Python engine."""
    program = None if choice is EngineChoice.PYTHON else find_llama_server(llama_server)
    if program is None and choice is EngineChoice.LLAMA_SERVER:
        raise InputError("There is no llama-server on PATH. Pass --llama-server PATH, or --engine python.")
    if program is None and find_bindings() is None:
        require_engine(resolve_rig())
    return program


def require_python_server() -> None:
    if missing := [name for name in _PYTHON_SERVER_NEEDS if importlib.util.find_spec(name) is None]:
        raise EngineError(
            f"llama-cpp-python's server needs {', '.join(missing)}: pip install 'llama-cpp-python[server]'"
        )


def target_of(program: Path | None) -> Engine:
    return read_engine(program) if program else Engine(python=True)


def service_findings(plan: Plan, service: Service) -> list[Finding]:
    """Return where the server will differ from what the user may expect."""
    endpoint, findings = service.endpoint, []
    if not endpoint.loopback and not endpoint.key:
        findings.append(warning(Code.NO_API_KEY, f"Anyone who can reach port {endpoint.port} can use this server."))
    if service.program is None:
        if ignored := [*plan.launch.extra_args, *service.flags]:
            message = f"llama-cpp-python's server ignores llama-server flags: {' '.join(ignored)}"
            findings.append(warning(Code.FLAGS_IGNORED, message, "Pass --llama-server PATH to use them."))
        if plan.launch.settings.n_parallel > 1:
            message = "llama-cpp-python's server answers one request at a time, whatever --parallel says."
            findings.append(warning(Code.ONE_AT_A_TIME, message, "Pass --llama-server PATH to answer several at once."))
        return findings
    if not endpoint.key and not plan.job.engine.restricts_origins:
        message = "This llama-server answers any web page that is open in a browser here."
        findings.append(warning(Code.ANY_ORIGIN, message, "Set an API key, or use a newer llama-server."))
    return findings + clean_environment(os.environ)[1]


def server_invocation(plan: Plan, service: Service) -> ProcessSpec:
    if service.program:
        return _llama_server(plan, service, service.program)
    alias = service.alias or Path(plan.job.model.path).name
    order = {
        "endpoint": vars(service.endpoint),
        "alias": alias,
        "sampling": dict(service.sampling),
        "save": service.save,
    }
    return replace(python_invocation("runtime.serve.python_worker", plan, order), secret=service.endpoint.key)


def _llama_server(plan: Plan, service: Service, program: Path) -> ProcessSpec:
    endpoint = service.endpoint
    environment = {**clean_environment(os.environ)[0], **plan.env}
    flags = [*with_sampling(plan, service.sampling).argv, *service.flags]
    flags += ["--host", endpoint.host, "--port", str(endpoint.port), *_cors_flags(endpoint, plan.job.engine)]
    if service.alias and not {"-a", "--alias"} & set(flags):
        flags += ["--alias", service.alias]
    stdin = ""
    if endpoint.key and os.name == "posix":  # `ps e` shows a process's environment
        flags, stdin = [*flags, "--api-key-file", "/dev/stdin"], endpoint.key + "\n"
    elif endpoint.key:
        environment["LLAMA_API_KEY"] = endpoint.key
    prefix = plan.prefix if plan.prefix and shutil.which(plan.prefix[0]) else []
    numa = plan.launch.settings.numa if plan.prefix and not prefix else None
    return ProcessSpec((*prefix, str(program), *flags), environment, stdin, numa, endpoint.key)


def _cors_flags(endpoint: Endpoint, engine: Engine) -> Sequence[str]:
    origins = endpoint.allowed_origins
    if "*" in origins or not engine.restricts_origins:
        return ()
    return "--cors-origins", ",".join(origins) or "localhost"


def python_invocation(module: str, plan: Plan, order: Mapping[str, object]) -> ProcessSpec:
    """Start one of rigfit's modules on a plan. It calls `receive_order` to get both."""
    from runtime.presets.writing import preset_bytes

    # -P keeps the working directory, which may well hold a `runtime` of its own, off the path.
    start = f"import runpy, sys; sys.path.append({str(_ROOT)!r}); runpy.run_module({module!r}, run_name='__main__')"
    stdin = json.dumps({**order, "preset": preset_bytes(preset_of("launch", plan)).decode()})
    environment = {**without_keys(os.environ), **plan.env}
    environment.pop("CONFIG_FILE", None)  # it would replace every setting (llama_cpp/server/app.py, create_app)
    return ProcessSpec((sys.executable, "-P", "-u", "-c", start), environment, stdin)


def receive_order() -> tuple[Plan, dict[str, Any]]:
    from runtime.presets.reading import preset_from_table
    from runtime.presets.restore import handed_over
    from runtime.userfile import Source

    order = json.load(sys.stdin)
    return handed_over(preset_from_table(tomllib.loads(order.pop("preset")), Source("the plan"), Path.cwd())), order
