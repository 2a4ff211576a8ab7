"""Settings that llama-server reads besides its flags, and that would change a planned placement.

It applies the system's config.ini, the user's, then `LLAMA_ARG_*`, then the flags. A flag replaces an earlier value,
but `-ot` rules add up, and a switch that is on cannot be turned off (common/arg.cpp).
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from fit.codes import Code
from fit.findings import Finding, warning
from fit.llamacpp.options import known_options
from runtime.presets.flags import SAFE_FLAGS
from runtime.serve.endpoint import KEY_FILE_VARIABLE, KEY_VARIABLES

_WINDOWS = os.name == "nt"
_CONFIG_HOME = "APPDATA" if _WINDOWS else "XDG_CONFIG_HOME"
SYSTEM_CONFIG = Path(os.environ.get("PROGRAMDATA", "") if _WINDOWS else "/etc") / "llama.cpp" / "config.ini"


def without_keys(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in (*KEY_VARIABLES, KEY_FILE_VARIABLE)}


def clean_environment(
    inherited: Mapping[str, str], system_config: Path = SYSTEM_CONFIG
) -> tuple[dict[str, str], list[Finding]]:
    """Return the environment to give llama-server, and what the user should know about it."""
    environment = without_keys(inherited)
    findings = []
    if dropped := sorted(name for name in environment if re.match(r"LLAMA_ARG_(?!LOG_)", name)):
        environment = {name: value for name, value in environment.items() if name not in dropped}
        findings.append(_ignored(", ".join(dropped)))
    user_config = Path(environment.get(_CONFIG_HOME) or "~/.config").expanduser() / "llama.cpp" / "config.ini"
    if keys := _risky_keys(user_config):
        environment[_CONFIG_HOME] = os.devnull
        findings.append(_ignored(f"{user_config}, which sets {keys}"))
    if keys := _risky_keys(system_config):
        message = f"{system_config} sets {keys}. llama-server always reads it, and the plan does not count it."
        findings.append(warning(Code.SYSTEM_CONFIG, message, "Remove those lines if the load fails or is slow."))
    return environment, findings


def _ignored(what: str) -> Finding:
    return warning(
        Code.INHERITED_SETTINGS,
        f"Ignoring {what}, so that the server runs as planned.",
        "Put llama-server flags that you want after `--`.",
    )


def _risky_keys(config: Path) -> str:
    """Name the keys that apply to every model, but for those known to leave memory alone (common/preset.cpp)."""
    try:
        text = config.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
    options = (option for option in known_options() if option.names[0] in SAFE_FLAGS)
    safe = {name.lstrip("-") for option in options for name in (*option.names, *option.negations, option.variable)}
    keys, applies = [], True
    for section, key in re.findall(r"^(?:\[\s*([^]]*?)\s*]|([\w.-]+)[ \t]*=)", text, re.MULTILINE):
        if section:
            applies = section in ("*", "default")
        elif applies and key != "version" and key not in safe:
            keys.append(key)
    return ", ".join(keys)
