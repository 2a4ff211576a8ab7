"""What a person types in a chat. Lines that are pasted together make one turn."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator

from rigfit.views.run import note

_MARK = "> "
_PASTE_GAP_S = 0.05  # nobody types a line this soon after the last


def is_command(line: str) -> bool:
    return re.fullmatch(r"/[a-z?]+", line.strip()) is not None


def typed_turns() -> Iterator[str]:
    """Yield each turn or command, until the input ends. Ctrl-C drops what was typed, as in a shell."""
    while True:
        lines: list[str] = []
        try:
            lines.append(_read_line(_MARK))
            while not is_command(lines[-1]) and _more_was_pasted():
                lines.append(_read_line(""))
        except KeyboardInterrupt:
            note("\n/exit or Ctrl-D leaves.")
            continue
        except EOFError:
            sys.stderr.write("\n")
            yield from _turns_in(lines)
            return
        yield from _turns_in(lines)


def _turns_in(lines: list[str]) -> list[str]:
    """Return the lines as one turn, but for a command at their end."""
    parts = ["\n".join(lines)]
    if lines and is_command(lines[-1]):
        parts = ["\n".join(lines[:-1]), lines[-1]]
    return [part.strip() for part in parts if part.strip()]


def _read_line(mark: str) -> str:
    if not sys.stdout.isatty():  # `input` would put its mark among the replies
        sys.stderr.write(mark)
        sys.stderr.flush()
        return input()
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)
    return input(mark)


def _more_was_pasted() -> bool:
    if sys.platform == "win32":
        import msvcrt

        time.sleep(_PASTE_GAP_S)
        return msvcrt.kbhit()
    import select

    return bool(select.select([sys.stdin], [], [], _PASTE_GAP_S)[0])
