"""A user unit for systemd. That of a stack starts a router, and holds its INI file."""

import re

from runtime.presets.exports.command import Export, Format, address_flags, cannot_hold
from runtime.presets.exports.router import ini_sections, router_command

_MOST_STARTS = 3
_STARTS_COUNTED_FOR = "6h"  # longer than that many loads of a large model, or the limit would never be reached


def unit_file(export: Export) -> list[str]:
    command = router_command(export.commands, "/dev/stdin") if export.is_stack else export.commands[0].with_alias()
    command = command.with_flags(*address_flags(export.port))
    # `env` looks the program up on PATH, and takes a path with characters that systemd refuses in an executable's.
    if "=" in command.start[0]:
        raise cannot_hold(Format.SYSTEMD, command.start[0], "a =")
    lines = command.lines(lambda word: _word(word.replace("$", "$$")))
    return [
        f"# Save as ~/.config/systemd/user/{export.name}.service, then: systemctl --user enable --now {export.name}",
        "# To have it start at boot, and stay when you log out: loginctl enable-linger",
        f"# It gives up after {_MOST_STARTS} starts in {_STARTS_COUNTED_FOR}. Then: systemctl --user reset-failed",
        "[Unit]",
        f"Description=llama-server with the {export.title}",
        f"StartLimitIntervalSec={_STARTS_COUNTED_FOR}",
        f"StartLimitBurst={_MOST_STARTS}",
        "",
        "[Service]",
        *(f"Environment={_word(f'{name}={value}')}" for name, value in command.env.items()),
        "ExecStart=/usr/bin/env " + " \\\n  ".join(lines),
        "Restart=on-failure",
        "RestartSec=10",
        *(_router_settings(export) if export.is_stack else ()),
        "",
        "[Install]",
        "WantedBy=default.target",
    ]


def _router_settings(export: Export) -> list[str]:
    return [
        "# One model that the kernel kills for lack of RAM must not end the others.",
        "OOMPolicy=continue",
        "# The router would offer the models in llama.cpp's cache too, and unload one of these for them.",
        "Environment=LLAMA_CACHE=%t/rigfit-no-models",
        "# The router's INI file.",
        *(f"StandardInputText={_escaped(line)}" for line in ini_sections(export.commands, load_at_start=True)),
    ]


def _escaped(text: str) -> str:
    """Escape as systemd.syntax(7) asks. A specifier is expanded even within quotes."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")


def _word(word: str) -> str:
    return word if re.fullmatch(r"[\w/.,:=+-]+", word) else f'"{_escaped(word)}"'
