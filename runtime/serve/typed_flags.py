"""The llama-server flags that the user types after `--`. Typing them is consent, but they must not undo the plan."""

from collections.abc import Sequence

from fit.codes import Code
from fit.findings import Finding
from fit.llamacpp.options import is_secret
from fit.llamacpp.read_args import read_command
from gguf_tools.errors import InputError
from runtime.presets.flags import spelled_flags

_KEY = "Set RIGFIT_API_KEY, or pass --api-key-file before the `--`."
_PROXY = "Put a reverse proxy in front of the server for that."
_INSTEAD = {
    "--host": "Pass --host before the `--`.",
    "--port": "Pass --port before the `--`.",
    "--api-key": _KEY,
    "--api-key-file": _KEY,
    "--cors-origins": "Pass --allow-origin before the `--`.",
    "--api-prefix": _PROXY,
    "--ssl-key-file": _PROXY,
    "--ssl-cert-file": _PROXY,
    "--log-disable": "rigfit reads the log for failed allocations.",
}


def check_typed_flags(words: Sequence[str]) -> list[Finding]:
    """Return a warning for each flag that may take memory which the plan has not counted."""
    findings = []
    for given in spelled_flags(words, "After `--`"):
        if instead := _INSTEAD.get(given.name):
            raise InputError(f"{given.spelling} cannot be passed on to llama-server. {instead}")
        if given.values and is_secret(given.name):
            raise InputError(f"The value of {given.spelling} would show in the process list. Leave it out.")
        command = read_command(given.words)
        if not command.extra_args:
            raise InputError(
                f"{given.spelling} is the plan's to set. Use rigfit's own option for it, before the `--`, "
                "or see what a command of your own needs with `rigfit check`."
            )
        findings += [finding for finding in command.findings if finding.code == Code.NOT_COUNTED]
    return findings
