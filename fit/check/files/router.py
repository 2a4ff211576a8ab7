"""The models of a llama-server that is a router (common/preset.cpp; tools/server/server-models.cpp)."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from fit.check.files.process import Process, Started, joined
from fit.check.files.reading import Reading, cannot_know
from fit.check.files.together import any_of
from fit.check.files.unknown import is_unknown
from fit.codes import Code
from fit.findings import Finding
from fit.llamacpp.options import (
    FALSE_WORDS,
    TRUE_WORDS,
    Given,
    all_flags,
    from_arguments,
    from_variables,
    negated_variable,
)
from fit.llamacpp.read_args import memory_options
from fit.llamacpp.values import Values
from gguf_tools.errors import InputError

MODELS_MAX = 4  # common/common.h
_ROUTERS_OWN = ("--models-preset", "--models-dir", "--models-max", "--models-autoload", "--models-memory-margin")
_SOURCES = ("--model", "--hf-repo", "--model-url", "--docker-repo")
_PRESET_ONLY = ("version", "load-on-startup", "stop-timeout", "dedup-cache-models")
_DRAFT_PREFIXES = ("mtp-", "dspark-", "dflash-")
_HEADER = re.compile(r"\[[ \t]*([^\]]+)\][ \t]*([;#].*)?")
_PAIR = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=([^;#]*)([;#].*)?", re.ASCII)

Preset = dict[str, Given]  # by option: a later value replaces an earlier one, for -ot too


def is_router(process: Process) -> bool:
    names = {given.name for given in (*from_variables(process.variables), *from_arguments(process.arguments))}
    return not names & set(_SOURCES) and bool(names & {"--models-preset", "--models-dir"})


def read_router(router: Process, reading: Reading) -> Started:
    """Return a process for each model. The router's own flags win over the file's, and those over its variables."""
    arguments = from_arguments(router.arguments)
    values = Values([*from_variables(router.variables), *arguments])
    presets = _in_folder(router, values.text("--models-dir"), reading)
    shared: Preset = {}
    if path := values.text("--models-preset"):
        try:
            sections = read_ini(reading.needed_file(router, path, "--models-preset file"))
        except InputError as problem:
            raise InputError(f"{path[-200:]}: {problem}") from None
        shared = sections.pop("*", {})
        presets |= {name: presets.get(name, {}) | section for name, section in sections.items()}
    if reading.entry in presets:
        presets = {reading.entry: presets[reading.entry]}
    own = {given.name: given for given in arguments if given.name not in _ROUTERS_OWN}
    children = [_child(router, name, shared | preset | own) for name, preset in presets.items()]
    if not children:
        raise InputError("its router has no model: its INI file has no section for one, and no folder holds one.")
    if is_unknown(limit := values.text("--models-max") or ""):
        raise cannot_know(limit, "is how many models are loaded at once")
    most = values.number("--models-max", least=-1)
    most = MODELS_MAX if most is None else most
    findings = _findings(values, most) if len(children) > 1 else ()
    return Started(tuple(children), tuple(any_of(len(children), most if most > 0 else len(children))), tuple(findings))


def _findings(values: Values, most: int) -> Iterator[Finding]:
    if most != 1:
        count = f"up to {most}" if most > 0 else "all"
        message = f"The router keeps {count} of its models loaded at once."
        yield Finding(Code.LOADED_TOGETHER, message, "With --models-max 1, each has the cards to itself.")
    if most != 1 and values.text("--models-memory-margin") not in (None, "0"):
        message = (
            "--models-memory-margin unloads models when the cards are full, but it leaves out RAM, drafts and "
            "projectors. This verdict does not rely on it."
        )
        yield Finding(Code.NOT_COUNTED, message)


def _child(router: Process, name: str, preset: Preset) -> Process:
    words = [word for given in preset.values() if given.spelling for word in (given.spelling, *given.values)]
    if not preset.keys() & set(_SOURCES) and "/" in name:  # a section for a model in llama.cpp's cache
        words = ["--hf-repo", name, *words]
    variables = {key: value for key, value in router.variables.items() if not key.startswith("LLAMA_ARG_MODELS_")}
    return replace(router, words=(*router.start, *words), variables=variables, name=name)


def with_config(process: Process, path: str, source: str) -> Process:
    """Return the process with what a config.ini sets for every model, as far as that bears on memory."""
    sections = read_ini(source, lenient=True)
    options = [given for name in ("*", "default") for given in sections.get(name, {}).values()]
    defaults = [given for given in options if given.spelling and given.name in memory_options()]
    if not defaults or process.container:
        return process
    message = f"{path} sets {', '.join(given.name for given in defaults)} for every model, and that is counted."
    findings = (*process.findings, Finding(Code.SYSTEM_CONFIG, message))
    return replace(process, defaults=(*process.defaults, *defaults), findings=findings)


def read_ini(source: str, *, lenient: bool = False) -> dict[str, Preset]:
    """Return each section's options. There is no quoting, and `;` or `#` starts a comment anywhere."""
    sections: dict[str, Preset] = {"default": {}}
    section = sections["default"]
    for number, line in enumerate(re.split(r"\r+\n|\r|\n", source), 1):
        if header := _HEADER.fullmatch(line):
            section = sections[header[1].strip()] = {}
        elif pair := _PAIR.fullmatch(line):
            if lenient and pair[1] not in _keys():  # config.ini is for all of llama.cpp's programs
                continue
            section |= _option(pair[1], pair[2].strip(" \t"), number)
        elif line.strip(" \t")[:1] not in ("", ";", "#"):
            raise InputError(
                f"llama-server refuses line {number}. Write `[name]` or `key = value` from the first column, "
                "with no dashes before a key."
            )
    return {name: preset for name, preset in sections.items() if preset or name != "default"}


@cache
def _keys() -> Mapping[str, str]:
    """Return the flag that each key stands for: a flag without its dashes, or its variable."""
    keys = {}
    for flag, option in all_flags().items():
        keys[flag.lstrip("-")] = flag
        keys[option.variable] = option.names[0]
        keys[negated_variable(option)] = (*option.negations, flag)[0]
    return keys


def _option(key: str, value: str, line: int) -> Preset:
    if key in _PRESET_ONLY:
        return {}
    if key not in _keys():
        raise InputError(f"llama-server has no option {key[:60]}, on line {line}, and exits on it.")
    flag = _keys()[key]
    option = all_flags()[flag]
    if option.values:
        return {option.names[0]: Given(option, flag, (value,))}
    positive = value not in FALSE_WORDS if flag in option.names else value not in TRUE_WORDS
    spellings = option.names if positive else option.negations
    # A switch that is turned off and has no negation still replaces the one in `[*]`.
    return {option.names[0]: Given(option, spellings[0] if spellings else "", positive=positive)}


def _in_folder(router: Process, folder: str | None, reading: Reading) -> dict[str, Preset]:
    if folder is None:
        return {}
    here = router.host_path(folder)
    if is_unknown(folder):
        raise cannot_know(folder, "names its folder of models")
    if here is None or not reading.files.exists(here):
        raise InputError(f"its --models-dir, {folder[:200]}, is not on this machine. Run rigfit where that folder is.")
    presets = {}
    for name in reading.files.names_in(here):
        reading.step()
        is_file = name.endswith(".gguf")
        names = [name] if is_file else [f"{name}/{inner}" for inner in reading.files.names_in(joined(here, name))]
        files = {_role(path): joined(folder, path) for path in reversed(names) if path.endswith(".gguf")}
        if "model" in files:
            options = [_option(key, path, 0) for key, path in files.items()]
            presets[name.removesuffix(".gguf")] = {key: given for option in options for key, given in option.items()}
    return presets


def _role(path: str) -> str:
    name = path.rpartition("/")[2]
    if "mmproj" in name:
        return "mmproj"
    return "model-draft" if name.startswith(_DRAFT_PREFIXES) else "model"
