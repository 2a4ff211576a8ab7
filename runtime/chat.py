"""A conversation with a loaded model, on either engine: its history, kept within the context, and streamed replies."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from gguf_tools.errors import InputError

Message = dict[str, str]  # "role" and "content"

# Old turns make way until this share of the context is free. Each time costs the whole prompt again, so it is generous.
_ROOM_AFTER_FORGETTING = 1 / 3
_LEAST_ROOM = 1 / 8


@dataclass
class Reply:
    """Filled in as the reply is streamed."""

    messages: list[Message]
    prompt: list[int]
    forgotten_turns: int
    max_tokens: int | None
    text: str = ""
    tokens: int = 0
    reused_tokens: int = 0
    first_token_s: float = 0.0
    decode_s: float = 0.0  # from the first token to the last
    ending: Literal["stop", "limit", "context", "interrupted"] = "interrupted"

    @property
    def prefill_tps(self) -> float:
        return (len(self.prompt) - self.reused_tokens) / self.first_token_s if self.first_token_s else 0.0

    @property
    def decode_tps(self) -> float:
        return (self.tokens - 1) / self.decode_s if self.decode_s else 0.0

    def cut_off(self) -> None:
        """Note that it ended for lack of room."""
        self.ending = "limit" if self.tokens == self.max_tokens else "context"


class Responder(Protocol):
    """An engine with a model loaded, and its sampling chosen."""

    n_ctx: int

    def tokenize(self, messages: Sequence[Message]) -> list[int]:
        """Return the prompt that the model's chat template makes of the messages."""

    def respond(self, reply: Reply) -> Generator[str, None, None]:
        """Yield the text to show, in pieces, and fill in `reply` meanwhile."""


class Chat:
    def __init__(self, responder: Responder, system: str | None = None, max_tokens: int | None = None) -> None:
        self._responder = responder
        self._max_tokens = max_tokens
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._history: list[Message] = []

    def clear(self) -> None:
        self._history = []

    def ask(self, words: str) -> tuple[Reply, Generator[str, None, None]]:
        """Return the reply's record and its text in pieces. Close the pieces to cut it short."""
        context = self._responder.n_ctx
        room_wanted = min(self._max_tokens or context, context * _LEAST_ROOM)
        reply = self._reply_to(words, forgotten_turns=0)
        if len(reply.prompt) > context - room_wanted:
            turns = len(self._history) // 2
            while reply.forgotten_turns < turns and len(reply.prompt) > context * (1 - _ROOM_AFTER_FORGETTING):
                reply = self._reply_to(words, reply.forgotten_turns + 1)
        if len(reply.prompt) >= context:
            raise InputError(
                f"The prompt has {len(reply.prompt)} tokens, but the context holds {context}. Use a larger --ctx."
            )
        return reply, self._stream(reply)

    def _reply_to(self, words: str, forgotten_turns: int) -> Reply:
        messages = [*self._system, *self._history[2 * forgotten_turns :], {"role": "user", "content": words}]
        return Reply(messages, self._responder.tokenize(messages), forgotten_turns, self._max_tokens)

    def _stream(self, reply: Reply) -> Generator[str, None, None]:
        try:
            yield from self._responder.respond(reply)
        finally:
            if reply.tokens:
                answer = {"role": "assistant", "content": reply.text}
                self._history = [*reply.messages[len(self._system) :], answer]
