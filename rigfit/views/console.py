"""The two consoles, and text that stays text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments

# C0 and C1 controls but for tab and newline, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Spell out control characters, so that a model, preset or path cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


class _Console(Console):
    def print(self, *objects: Any, **options: Any) -> None:
        """Leave a line that is too long to the terminal. Cut short, a command could not be pasted."""
        super().print(*objects, **{"crop": False, **options})


def console(*, stderr: bool = False) -> Console:
    """Markup is off, so styles come from `Text` objects and never from a string's content."""
    return _Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_trimmed(out: Console, renderable: RenderableType) -> None:
    """Print without the spaces that pad a table's lines, which would show in a pipe or a paste."""
    for line in Segment.split_lines(out.render(renderable)):
        width = Segment("".join(segment.text for segment in line).rstrip()).cell_length
        out.print(Segments([*Segment.adjust_line_length(line, width), Segment.line()]))


def print_sections(out: Console, sections: Iterable[Sequence[RenderableType]]) -> None:
    """Print those that are not empty, with a blank line between them."""
    for index, section in enumerate(filter(None, sections)):
        if index:
            out.print()
        for renderable in section:
            print_trimmed(out, renderable)


def print_json(value: object) -> None:
    sys.stdout.write(json.dumps(value, indent=2, allow_nan=False) + "\n")
