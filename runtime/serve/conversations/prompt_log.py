"""The latest prompts of a llama-server, collected from the folder to which it writes each one."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from runtime.serve.conversations.store import Prompt

_COLLECT_S = 2.0
_MOST_PROMPTS = 1000
_MOST_LENGTH = 32_000_000  # of them all, in characters or tokens
_REPEATED_SHARE = 0.9  # a template may rewrite the end of the last prompt in the next


class PromptLog:
    def __init__(self, folder: Path) -> None:
        self.prompts: list[Prompt] = []  # the latest first
        self._folder = folder

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Keep the folder nearly empty during the block, and empty it at the end."""
        done = threading.Event()

        def keep_collecting() -> None:
            while not done.wait(_COLLECT_S):
                self.collect(older_than_s=1)  # a newer file may be half written

        thread = threading.Thread(target=keep_collecting, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.collect()

    def collect(self, older_than_s: float | None = None) -> None:
        for path in sorted(self._folder.glob("*.txt")):  # their names are times
            with contextlib.suppress(OSError):
                if older_than_s is None or time.time() - path.stat().st_mtime > older_than_s:
                    text = path.read_bytes().decode(errors="replace")
                    path.unlink()
                    for prompt in prompts_in(text):
                        self.prompts = with_prompt(self.prompts, prompt)


def prompts_in(text: str) -> list[Prompt]:
    """Return the prompts of one request. Text is logged as it is, and anything else as JSON (server-context.cpp)."""
    try:
        value = json.loads(text) if text.startswith("[\n") else None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        return [text] if text else []
    if _is_tokens(value):
        return [value]
    return [part for part in value if part and (isinstance(part, str) or _is_tokens(part))]


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(token, int) and token >= 0 for token in value)


def with_prompt(prompts: Sequence[Prompt], latest: Prompt) -> list[Prompt]:
    """Return the prompts with the latest in front, without those that it continues, and within the limits."""
    kept, length = [latest], len(latest)
    for prompt in prompts[: _MOST_PROMPTS - 1]:
        repeated = int(len(prompt) * _REPEATED_SHARE) + 1
        if prompt[:repeated] != latest[:repeated] and length + len(prompt) <= _MOST_LENGTH:
            kept.append(prompt)
            length += len(prompt)
    return kept
