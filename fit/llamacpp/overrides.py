"""`-ot` rules: writing short ones for a set of moved tensors, and replaying any rules as the engine does."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fit.placement import Placement, Rule
from gguf_tools.model import Model, Tensor

_BLOCK_NAME = re.compile(r"blk\.(0|[1-9][0-9]*)\.(.+)")


def rule_effects(model: Model, rules: Sequence[Rule]) -> list[tuple[Tensor, ...]]:
    """Return the tensors that each rule takes: it is searched anywhere in the name, and the first match wins."""
    left = list(model.tensors)
    effects = []
    for rule in rules:
        search = re.compile(rule.pattern, re.ASCII).search
        taken = {tensor.name: tensor for tensor in left if search(tensor.name)}
        effects.append(tuple(taken.values()))
        left = [tensor for tensor in left if tensor.name not in taken]
    return effects


def place(model: Model, devices: Sequence[str], layer_devices: Sequence[str], rules: Sequence[Rule] = ()) -> Placement:
    effects = zip(rules, rule_effects(model, rules), strict=True)
    moved = {tensor.name: rule.device for rule, tensors in effects for tensor in tensors}
    return Placement(tuple(devices), tuple(layer_devices), tuple(rules), moved)


def rules_for(moved: Mapping[str, str]) -> tuple[Rule, ...]:
    """Return anchored rules that move these tensors and no others.

    They are few and short because the engine compiles every rule again for every tensor (llama-model-loader.cpp).
    """
    tails: dict[tuple[str, int], list[str]] = {}
    rules = []
    for name, device in sorted(moved.items()):
        if match := _BLOCK_NAME.fullmatch(name):
            tails.setdefault((device, int(match[1])), []).append(match[2])
        else:
            rules.append(Rule(f"^{_escape(name)}$", device))
    blocks: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for (device, block), names in sorted(tails.items()):
        blocks.setdefault((device, tuple(names)), []).append(block)
    rules += [
        Rule(rf"^blk\.{_numbers(numbers)}\.{_words(names)}$", device) for (device, names), numbers in blocks.items()
    ]
    return tuple(rules)


def _escape(text: str) -> str:
    """Match `text` literally in ECMAScript and in Python, without the comma and `=` that split an `-ot` value."""
    return re.sub(r"[^\w]", lambda match: r"\." if match[0] == "." else rf"\x{ord(match[0]):02x}", text, flags=re.ASCII)


def _either(choices: Iterable[str]) -> str:
    unique = list(dict.fromkeys(choices))
    return unique[0] if len(unique) == 1 else f"({'|'.join(unique)})"


def _numbers(numbers: Sequence[int]) -> str:
    """Turn 8, 9, 10...29 into `(8|9|(1|2)[0-9])`.

    `std::regex` takes 40 µs to compile a bracket and 0.4 µs for a plain choice (measured), so there is one at most.
    """
    tens = Counter(number // 10 for number in numbers if number >= 10)
    full = [ten for ten, count in tens.items() if count == 10]
    if len(full) < 2:
        return _either(map(str, numbers))
    return _either(
        [*(str(number) for number in numbers if number // 10 not in full), f"{_either(map(str, full))}[0-9]"]
    )


def _words(names: Sequence[str]) -> str:
    """Turn ffn_up_exps.weight and ffn_down_exps.weight into `ffn_(down|up)_exps\\.weight`."""
    pieces = [re.fullmatch(r"(ffn_)(gate_up|gate|up|down)(\w*\.)(\w+)", name) for name in names]
    columns = [sorted(set(column)) for column in zip(*(piece.groups() for piece in pieces if piece), strict=True)]
    if all(pieces) and len(names) == len(columns[1]) * len(columns[2]) * len(columns[3]):
        return "".join(_either(map(_escape, column)) for column in columns)
    return _either(map(_escape, names))
