"""A shell script's syntax tree, from tree-sitter-bash."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from fit.check.files.reading import MOST_DEPTH, too_deep
from fit.llamacpp.typography import CURLY_QUOTES
from gguf_tools.errors import InputError

# What the parser does not understand within these only makes their value unknown.
_SELF_CONTAINED = ("command_substitution", "expansion", "arithmetic_expansion", "test_command", "heredoc_body")
_NODES_PER_LEVEL = 4


@lru_cache(maxsize=32)
def parsed(text: str) -> Node:
    """Return the tree. Raises InputError for a mistake in the syntax."""
    root = Parser(Language(tree_sitter_bash.language())).parse(text.encode(errors="replace")).root_node
    pending = [(root, 0, False)]
    while pending:
        node, depth, contained = pending.pop()
        if depth > MOST_DEPTH * _NODES_PER_LEVEL:
            raise too_deep()
        if (node.is_error or node.is_missing) and not contained:
            raise _mistake(text, line_of(node))
        contained = contained or node.type in _SELF_CONTAINED
        pending += [(child, depth + 1, contained) for child in reversed(node.children)]
    return root


def _mistake(text: str, line: int) -> InputError:
    for number, content in enumerate(text.split("\n"), 1):
        if re.search(f"[ =][{CURLY_QUOTES}]", content.partition("#")[0]):
            return InputError(f"line {number} has curly quotes, which a shell takes for letters. Type straight ones.")
    return InputError(
        f"line {line} is not valid in a shell script: a quote or a bracket is not closed, "
        "or a value with ( or | in it has no quotes."
    )


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


def descendants(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        pending += node.named_children


def between(outer: Node, start: int, end: int) -> str:
    """Return a part of a node's text, by positions in the script."""
    return (outer.text or b"")[start - outer.start_byte : end - outer.start_byte].decode(errors="replace")


def words_of(outer: Node, nodes: Sequence[Node]) -> list[list[Node]]:
    """Return the nodes grouped into words. The parser cuts a word at some backslashes, where a shell does not."""
    words: list[list[Node]] = []
    for node in nodes:
        if words and not between(outer, words[-1][-1].end_byte, node.start_byte).replace("\\\n", ""):
            words[-1].append(node)
        elif node.type != "comment":
            words.append([node])
    return words


def words_after_redirections(command: Node) -> list[list[Node]]:
    """Return the arguments in `> log -c 4096`, which the parser hangs on the redirection."""
    node = command
    while node.parent and node.parent.type in ("list", "pipeline") and node.next_named_sibling is None:
        node = node.parent
    if node.parent is None or node.parent.type != "redirected_statement":
        return []
    words = []
    for redirection in node.parent.children_by_field_name("redirect"):
        words += words_of(redirection, redirection.children_by_field_name("destination"))[1:]
        words += words_of(redirection, redirection.children_by_field_name("argument"))
    return words
