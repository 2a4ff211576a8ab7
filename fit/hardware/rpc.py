"""Devices on other machines, reached through llama.cpp's RPC."""

import re
import shlex
from collections.abc import Collection

from fit.codes import Code
from fit.findings import Finding, warning
from fit.hardware.rig import Rig
from gguf_tools.errors import InputError

DEFAULT_PORT = 50052
LAN_GBS = 0.117  # what TCP carries over gigabit Ethernet: assumed where a link is neither measured nor given
_ENDPOINT = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]{0,252})(?::([0-9]{1,5}))?")


def parse_endpoint(text: str, what: str) -> str:
    """Return `host:port`. The engine's client has no IPv6, and the name ends up inside `-ot` rules."""
    match = _ENDPOINT.fullmatch(text.strip())
    if match is None or not 0 < int(match[2] or DEFAULT_PORT) < 2**16:
        raise InputError(f"{what}: {text[:60]!r} is not HOST:PORT, with a host name or an IPv4 address.")
    return f"{match[1]}:{int(match[2] or DEFAULT_PORT)}"


def endpoints(rig: Rig, devices: Collection[str]) -> list[str]:
    """Return the value of `--rpc`. RPC0, RPC1... count across servers, so an unused one before a used one stays."""
    remotes = [(gpu.remote.endpoint, gpu.name in devices) for gpu in rig.every_gpu if gpu.remote]
    last_used = max((at for at, (_, used) in enumerate(remotes) if used), default=-1)
    return list(dict.fromkeys(endpoint for endpoint, _ in remotes[: last_used + 1]))


def worker_command(endpoint: str) -> list[str]:
    host, port = endpoint.rsplit(":", 1)
    # The server binds only to a numeric address (ggml-rpc, inet_addr).
    address = "127.0.0.1" if host == "localhost" else host
    if not re.fullmatch(r"[0-9.]+", address):
        address = "0.0.0.0"
    return ["ggml-rpc-server", "--host", address, "--port", port]


def worker_commands(rig: Rig, devices: Collection[str]) -> list[list[str]]:
    return [worker_command(endpoint) for endpoint in endpoints(rig, devices)]


def remote_findings(rig: Rig, devices: Collection[str]) -> tuple[Finding, ...]:
    findings = [
        Finding(
            Code.RPC_WORKER, f"The worker at {endpoint} must be running first.", shlex.join(worker_command(endpoint))
        )
        for endpoint in endpoints(rig, devices)
    ]
    if findings:
        message = "RPC has no authentication and no encryption: whoever reaches a worker's port can take it over."
        findings.append(warning(Code.RPC_NO_AUTHENTICATION, message, "Use a private network or an SSH tunnel."))
    if unused := [gpu.name for gpu in rig.gpus if gpu.remote and gpu.name not in devices]:
        findings.append(
            Finding(Code.RPC_UNUSED, f"Left out {', '.join(unused)}: the plan is no faster with remote devices.")
        )
    return tuple(findings)
