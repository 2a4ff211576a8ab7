"""The reader of llama-swap's configuration: each model's command, and which models can be loaded together."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fit.check.files.process import Process, Started
from fit.check.files.reading import Reading
from fit.check.files.together import Sets, all_of
from fit.check.files.unknown import unknown
from fit.check.files.windows import split_command_line
from fit.check.files.wrappers import split_words, with_assignments
from fit.check.files.yaml_tree import Tree, at, items, mapping, read_yaml, switch, text, texts
from gguf_tools.errors import InputError

_FIRST_PORT = 5800
_MACRO = re.compile(r"\$\{(env\.)?([\w-]+)\}")
_WINDOWS_PATH = re.compile(r"""(^|[\s"])[A-Za-z]:\\|\.exe\b""")


def read_llama_swap(source: str, parent: Process, reading: Reading) -> Started:
    config = read_yaml(source, reading)
    models = {
        name: mapping(model, f"the model {name}") for name, model in mapping(config.get("models"), "models").items()
    }
    chosen = [name for name, model in models.items() if reading.entry in (name, *_aliases(model))]
    processes = []
    for place, name in enumerate(chosen or models):
        macros = mapping(config.get("macros"), "macros") | mapping(models[name].get("macros"), "macros")
        macros |= {"PORT": str(_FIRST_PORT + place), "MODEL_ID": name}
        process = _process(name, models[name], macros, parent, reading)
        processes.append(replace(process, name=reading.entry or name) if chosen else process)
    if chosen:
        return Started(tuple(processes), ((0,),))
    return Started(tuple(processes), tuple(_together(config, list(models), reading)))


def _aliases(model: dict[str, Tree]) -> list[Tree]:
    return [at(alias, "id") or alias for alias in items(model.get("aliases"))]


def _process(name: str, model: dict[str, Tree], macros: dict[str, Tree], parent: Process, reading: Reading) -> Process:
    """Its command is split as a shell would, but no shell runs it (internal/config/commands.go)."""
    what = f"the cmd of {name[:80]}"
    command = _expanded(_without_comments(text(model.get("cmd"), what)), macros, parent.variables, reading)
    lines = [line.rstrip().removesuffix("\\") for line in _without_comments(command).splitlines()]
    line = " ".join(lines)
    words = split_command_line(line) if _WINDOWS_PATH.search(line) else split_words(line, what)
    if not words:
        raise InputError(f"the model {name[:80]} has no cmd.")
    process = replace(parent, words=tuple(words), name=name, wrappers=())
    for entry in texts(model.get("env"), "env"):
        process, _ = with_assignments(process, [_expanded(entry, macros, parent.variables, reading)])
    return process


def _without_comments(command: str) -> str:
    return "\n".join(line for line in command.splitlines() if not line.lstrip().startswith("#"))


def _expanded(source: str, macros: dict[str, Tree], variables: Mapping[str, str], reading: Reading) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[2]
        if match[1]:
            return reading.charged(variables.get(name, unknown(f"${name}")))
        if name not in macros:
            raise InputError(f"it has no macro {match[0][:80]}, so llama-swap refuses it. Add it under `macros`.")
        with reading.nested():
            return reading.charged(_expanded(text(macros[name], f"the macro {name}"), macros, variables, reading))

    return _MACRO.sub(value, source)


def _together(config: dict[str, Tree], names: list[str], reading: Reading) -> Sets:
    settings = mapping(at(config, "routing", "router", "settings"), "routing") | config
    places = {name: place for place, name in enumerate(names)}
    use = at(config, "routing", "router", "use")
    if settings.get("matrix") and use != "group":
        sets = _Matrix(settings["matrix"], places, reading).sets()
    else:
        sets = _by_groups(mapping(settings.get("groups"), "groups"), places)
    listed = {place for members in sets for place in members}
    return [*sets, *((place,) for place in places.values() if place not in listed)]


def _by_groups(groups: dict[str, Tree], places: Mapping[str, int]) -> Sets:
    """An exclusive group unloads the others, but for persistent ones. A group that is not exclusive unloads none."""
    taking_turns: Sets = []
    beside: list[Sets] = []
    ungrouped = dict(places)
    for group in groups.values():
        members = [ungrouped.pop(name) for name in texts(at(group, "members"), "members") if name in ungrouped]
        sets: Sets = [(member,) for member in members] if switch(at(group, "swap"), default=True) else [tuple(members)]
        if switch(at(group, "exclusive"), default=True) and not switch(at(group, "persistent"), default=False):
            taking_turns += sets
        else:
            beside.append(sets)
    return all_of([[*taking_turns, *((place,) for place in ungrouped.values())], *beside])


class _Matrix:
    """Sets such as `(a | b) & c & +other`, in which & binds more tightly than |."""

    def __init__(self, matrix: Tree, places: Mapping[str, int], reading: Reading) -> None:
        short_names = mapping(at(matrix, "vars"), "vars")
        self._models = {name: text(model, "vars") for name, model in short_names.items()}
        self._sets = mapping(at(matrix, "sets"), "sets")
        self._places = places
        self._reading = reading

    def sets(self) -> Sets:
        return [members for name in self._sets for members in self._named(name)]

    def _named(self, name: str) -> Sets:
        if name not in self._sets:
            raise InputError(f"its matrix has no set {name[:80]}.")
        tokens = deque(re.findall(r"[()&|]|[^\s()&|]+", text(self._sets[name], f"the set {name}")))
        sets = self._either(tokens)
        if tokens:
            raise InputError(f"the set {name[:80]} of its matrix has a stray {tokens[0][:40]}.")
        return sets

    def _either(self, tokens: deque[str]) -> Sets:
        with self._reading.nested():
            sets, factors = [], [self._operand(tokens)]
            while tokens and tokens[0] in ("&", "|"):
                if tokens.popleft() == "|":
                    sets += self._all_of(factors)
                    factors = []
                factors.append(self._operand(tokens))
            return sets + self._all_of(factors)

    def _all_of(self, factors: Sequence[Sets]) -> Sets:
        sets = all_of(factors)
        self._reading.step(len(sets))
        return sets

    def _operand(self, tokens: deque[str]) -> Sets:
        token = tokens.popleft() if tokens else ""
        if token == "(":
            sets = self._either(tokens)
            if not tokens or tokens.popleft() != ")":
                raise InputError("a bracket in its matrix is not closed.")
            return sets
        if token.startswith("+"):
            return self._named(token[1:])
        model = self._models.get(token, token)
        if model not in self._places:
            raise InputError(f"its matrix names {token[:80]!r}, which is none of its models.")
        return [(self._places[model],)]
