"""Where in a chat prompt a later prompt is likely to part from it."""

from collections.abc import Callable
from dataclasses import dataclass

import llama_cpp
import numpy as np

from gguf_tools.errors import InputError
from runtime.python_engine.chat_template import ChatTemplate
from runtime.python_engine.prompt_cache.store import Tokens, common_length

_MARKUP = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


@dataclass(frozen=True)
class Turns:
    reply_opening: tuple[int, ...] = ()  # the generation prompt
    user_opening: int | None = None  # the last special token before a user's words

    def settled(self, prompt: Tokens) -> int:
        """Return how much of the prompt the next turn will repeat.

        Templates may open a past reply differently from a new one: most reasoning models drop `<think>`.
        """
        opening = len(self.reply_opening)
        opens_reply = opening and tuple(prompt[-opening:]) == self.reply_opening
        return max(1, len(prompt) - (opening if opens_reply else 1))

    def last_message(self, prompt: Tokens) -> int:
        """Return where the last message starts: what is before it, another conversation or an edit may share."""
        openings = np.flatnonzero(prompt[: self.settled(prompt)] == self.user_opening)
        return int(openings[-1]) + 1 if len(openings) else 0


def read_turns(template: ChatTemplate, attributes: Callable[[int], int]) -> Turns:
    """Find out by rendering a few prompts."""

    def render(words: str, *, open_reply: bool) -> Tokens:
        return np.array(template.tokens([{"role": "user", "content": words}], open_reply=open_reply), np.intc)

    try:
        opened, closed, other = (
            render("a", open_reply=True),
            render("a", open_reply=False),
            render("b", open_reply=False),
        )
    except InputError:
        return Turns()
    markup = [token for token in closed[: common_length(closed, other)].tolist() if attributes(token) & _MARKUP]
    return Turns(tuple(opened[common_length(opened, closed) :].tolist()), markup[-1] if markup else None)
