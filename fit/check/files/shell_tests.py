"""The outcome of `[ ... ]` and `[[ ... ]]`: True, False, or None where only running the script would tell."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from tree_sitter import Node

from fit.check.files.arithmetic import compared
from fit.check.files.shell_syntax import text_of
from fit.check.files.shell_words import Words
from fit.check.files.unknown import is_unknown

_FILE_TESTS = ("-e", "-f", "-d", "-r", "-s", "-x")


def negated(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def outcome_of(node: Node, words: Words, exists: Callable[[str], bool | None]) -> bool | None:
    operands = [child for child in node.named_children if child.type != "test_operator"]
    sign = node.child_by_field_name("operator")
    operator = text_of(sign) if sign else ""
    if node.has_error:
        return None
    if node.type in ("test_command", "parenthesized_expression"):
        return outcome_of(operands[0], words, exists) if len(operands) == 1 else None
    if operator == "!" and len(operands) == 1:
        return negated(outcome_of(operands[0], words, exists))
    if operator in ("&&", "-a", "||", "-o") and len(operands) == 2:
        outcomes = {outcome_of(operand, words, exists) for operand in operands}
        deciding = operator in ("||", "-o")
        if deciding in outcomes:
            return deciding
        return None if None in outcomes else not deciding
    if not node.type.endswith("_expression"):
        return simple_test(["-n", words.value([node])], exists)
    values = [words.value([operand]) for operand in operands]
    return simple_test([*values[:-1], operator, *values[-1:]], exists)


def simple_test(arguments: list[str], exists: Callable[[str], bool | None]) -> bool | None:
    """Return the outcome of `test` with one operator."""
    if any(map(is_unknown, arguments)):
        return None
    match arguments:
        case ["-n", value]:
            return bool(value)
        case ["-z", value]:
            return not value
        case [operator, path] if operator in _FILE_TESTS:
            return exists(path)
        case [left, "=" | "==", right]:
            return left == right or fnmatchcase(left, right)
        case [left, "!=", right]:
            return left != right and not fnmatchcase(left, right)
        case [left, operator, right]:
            return compared(left, operator.removeprefix("-"), right)
    return None
