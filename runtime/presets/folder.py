"""Preset names, and the files that they stand for."""

import difflib
import os
import re
from pathlib import Path

from gguf_tools.errors import InputError
from runtime.paths import data_folder

SUFFIX = ".toml"
# No separator and no leading dot, so a name cannot leave the folder. Nor may it pass for a file or a Windows device.
_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))\w[\w.+-]{0,59}(?<!\.toml)(?<!\.gguf)(?<!\.)", re.I)


def preset_folder() -> Path:
    return data_folder() / "presets"


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def path_for(name: str) -> Path:
    if not is_name(name):
        raise InputError(
            f"{name!r} cannot be a preset's name. Use up to 60 letters, digits, dots, dashes and underscores, "
            "starting with a letter or digit, and without a file extension."
        )
    return preset_folder() / f"{name}{SUFFIX}"


def preset_names() -> list[str]:
    return sorted(path.stem for path in preset_folder().glob(f"*{SUFFIX}") if is_name(path.stem))


def names_preset(source: str | os.PathLike[str]) -> bool:
    """Whether MODEL|PRESET is a preset. A saved name beats a file or folder of that name, which `./` still reaches."""
    text = os.fspath(source)
    if is_name(text):
        return path_for(text).is_file() or not Path(text).exists()
    return text.lower().endswith(SUFFIX)


def find_preset(source: str | os.PathLike[str]) -> Path:
    text = os.fspath(source)
    if is_name(text):
        return saved_path(text)
    if text.lower().endswith(".gguf"):
        raise InputError(f"{text} is a model, not a preset. Plan it first: `rigfit plan`, or rigfit.plan() in Python.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown user)
    if not path.is_file():
        raise InputError(f"There is no preset file {text}.")
    return path.absolute()


def saved_path(name: str) -> Path:
    path = path_for(name)
    if not path.is_file():
        close = difflib.get_close_matches(name, preset_names(), n=1)
        hint = f"Did you mean {close[0]}?" if close else "`rigfit preset list` shows the saved presets."
        raise InputError(f"No preset or file is named {name}. {hint}")
    return path


def name_taken(name: str) -> InputError:
    return InputError(f"A preset named {name} exists. Pass --force to replace it, or choose another name.")


def remove_preset(name: str) -> None:
    saved_path(name).unlink(missing_ok=True)
