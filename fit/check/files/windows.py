"""How a Windows program splits its command line into arguments (Microsoft's "Parsing C command-line arguments")."""

import re

_PIECE = re.compile(r'(\\*)"|[ \t\r\n]+|\\+|[^\\" \t\r\n]+')


def split_command_line(line: str) -> list[str]:
    words: list[str] = []
    word: str | None = None
    quoted = False
    at = 0
    while piece := _PIECE.match(line, at):
        at = piece.end()
        backslashes = piece[1]
        if backslashes is not None:
            word = (word or "") + "\\" * (len(backslashes) // 2)
            if len(backslashes) % 2:
                word += '"'
            elif quoted and line.startswith('"', at):
                word += '"'
                at += 1
            else:
                quoted = not quoted
        elif quoted or piece[0][0] not in " \t\r\n":
            word = (word or "") + piece[0]
        elif word is not None:
            words.append(word)
            word = None
    return words if word is None else [*words, word]
