"""A Compose file with one service: a model's llama-server, or a stack's router."""

import json
import posixpath
import re
from collections.abc import Iterator

from fit.hardware.rig import Backend
from gguf_tools.errors import InputError
from runtime.presets.exports.command import Command, Export
from runtime.presets.exports.router import ini_sections, router_command

_PORT = 8080  # in the container, where the image's own health check looks
_INI = "/models.ini"
# The tags, and the devices that each build needs, are those of llama.cpp's docs/docker.md.
_IMAGE = "local/llama.cpp"
_TAGS = {
    None: "server",
    Backend.CUDA: "server-cuda",
    Backend.ROCM: "server-rocm",
    Backend.VULKAN: "server-vulkan",
    Backend.SYCL: "server-intel",
}
_DEVICE_FILES = {Backend.ROCM: ("/dev/kfd", "/dev/dri"), Backend.VULKAN: ("/dev/dri",), Backend.SYCL: ("/dev/dri",)}


def compose_file(export: Export) -> list[str]:
    command = router_command(export.commands, _INI) if export.is_stack else export.commands[0].with_alias()
    command = command.with_flags("--host", "0.0.0.0", "--port", str(_PORT))
    backend = _backend(export)
    service = re.sub(r"[^a-z0-9_.-]", "_", export.name.lower())
    return [
        f"# The {export.title}. Start it with: docker compose up -d",
        f"# Set LLAMA_IMAGE to llama.cpp's {_TAGS[backend]} image, or build that as its docs/docker.md says.",
        "services:",
        f"  {_string(service)}:",
        f'    image: "${{LLAMA_IMAGE:-{_IMAGE}:{_TAGS[backend]}}}"',
        *_numa(command),
        "    command: [",
        *(f"      {', '.join(map(_string, flag.words))}," for flag in command.flags),
        "    ]",
        *_block("environment", [f"- {_string(f'{name}={value}')}" for name, value in command.env.items()]),
        *_block("ports", [f'- "127.0.0.1:{export.port or _PORT}:{_PORT}"']),
        *_block("volumes", [_mount(folder) for folder in _folders(export)]),
        *_cards(backend),
        "    restart: on-failure:3  # `unless-stopped` also starts it at boot, but never gives up on a load that fails",
        *(_ini_config(export) if export.is_stack else ()),
    ]


def _string(text: str) -> str:
    """Compose expands a `$` wherever it stands, and `$$` is one."""
    return json.dumps(text.replace("$", "$$"), ensure_ascii=False)


def _block(key: str, lines: list[str]) -> list[str]:
    return [f"    {key}:", *(f"      {line}" for line in lines)] if lines else []


def _backend(export: Export) -> Backend | None:
    plans = [command.plan for command in export.commands]
    backends = {plan.job.rig.gpu(use.name).backend for plan in plans for use in plan.devices[:-1]}
    if len(backends) > 1 or not backends <= _TAGS.keys():
        raise InputError(f"llama.cpp has no image for {' with '.join(sorted(backends))}. Choose another --format.")
    return backends.pop() if backends else None


def _numa(command: Command) -> list[str]:
    if not command.plan.prefix:
        return []
    words = (*command.plan.prefix, "/app/llama-server")
    return [
        "    # The plan has a NUMA policy, so the image needs numactl, which llama.cpp's own do not have.",
        f"    entrypoint: [{', '.join(map(_string, words))}]",
        "    cap_add: [SYS_NICE]",
    ]


def _files(command: Command) -> Iterator[str]:
    job = command.plan.job
    yield from (model.path for model in (job.model, job.draft, job.projector, *job.adapters) if model)
    yield from (flag.value for flag in command.flags if flag.name == "--chat-template-file")


def _folders(export: Export) -> list[str]:
    """Return the folders to mount at their own paths: a model's other parts lie beside it, or behind links."""
    files = [file for command in export.commands for file in _files(command)]
    if windows_path := next((file for file in files if re.match(r"[A-Za-z]:[/\\]|\\\\", file)), None):
        raise InputError(f"A container cannot have the path {windows_path}. Plan and export in WSL.")
    files = [path for file in files if file.startswith("/") for path in (file, posixpath.realpath(file))]
    return list(dict.fromkeys(file if posixpath.dirname(file) == "/" else posixpath.dirname(file) for file in files))


def _mount(folder: str) -> str:
    return f"- {{type: bind, source: {_string(folder)}, target: {_string(folder)}, read_only: true}}"


def _cards(backend: Backend | None) -> list[str]:
    """The container gets every card, so that they keep the names that the flags give them."""
    if backend is Backend.CUDA:
        reservation = "      - {driver: nvidia, count: all, capabilities: [gpu]}"
        return _block("deploy", ["resources:", "  reservations:", "    devices:", reservation])
    return _block("devices", [f"- {file}" for file in _DEVICE_FILES[backend]]) if backend else []


def _ini_config(export: Export) -> list[str]:
    return [
        *_block("configs", [f"- {{source: models, target: {_INI}}}"]),
        "configs:",
        "  models:",
        "    content: |",
        *(f"      {line.replace('$', '$$')}" for line in ini_sections(export.commands, load_at_start=True)),
    ]
