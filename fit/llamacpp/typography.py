"""Characters that a web page or a word processor puts into a command, and that llama-server does not understand."""

import re
from collections.abc import Sequence

from fit.llamacpp.options import Given
from gguf_tools.errors import InputError

CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_ODD_SPACE = "[\u00a0\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff]"
_BETWEEN_ARGUMENTS = re.compile(rf"^{_ODD_SPACE}|{_ODD_SPACE}$|{_ODD_SPACE}--?[A-Za-z]")
_LONG_DASH = re.compile("-?[\u2010-\u2015\u2212]-?[A-Za-z]")


def refuse_typography(given: Sequence[Given]) -> None:
    """Raise InputError for the first such character. No value is shown, since it may be a key."""
    flag = "the program's name"
    for use in given:
        where = f"after {flag}"
        if named := re.match(r"--?[A-Za-z][\w-]{0,40}|LLAMA_\w+", use.spelling, re.ASCII):
            flag = named[0]
            where = f"at {flag}"
        if re.search(_ODD_SPACE, use.spelling) or any(map(_BETWEEN_ARGUMENTS.search, use.values)):
            raise InputError(
                f"There is a no-break space or an invisible one {where}. It does not separate arguments, "
                "so llama-server refuses the command. Type a plain space in its place."
            )
        if any(word.startswith(tuple(CURLY_QUOTES)) for word in (use.spelling, *use.values)):
            raise InputError(f"There are curly quotes {where}, which reach llama-server as text. Type straight ones.")
        if _LONG_DASH.match(use.spelling):
            raise InputError(f"A flag {where} begins with a long dash, which llama-server refuses. Type - or --.")
