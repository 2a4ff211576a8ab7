"""A conversation with a loaded model: its history, kept within the context, and streamed replies."""

import codecs
import contextlib
import itertools
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import llama_cpp

from gguf_tools.errors import InputError
from runtime.python_engine.chat_template import ChatTemplate, Message
from runtime.python_engine.llama import PlannedLlama

# Old turns make way until this share of the context is free. Each time costs the whole prompt again, so it is generous.
_ROOM_AFTER_FORGETTING = 1 / 3
_LEAST_ROOM = 1 / 8


@dataclass
class Reply:
    """Filled in as the reply is streamed."""

    prompt: list[int]
    forgotten_turns: int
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


class Chat:
    def __init__(
        self,
        llama: PlannedLlama,
        sampling: Mapping[str, float],
        system: str | None = None,
        max_tokens: int | None = None,
    ) -> None:
        """`sampling` has the names of Llama.create_completion."""
        self._llama, self._template, self._max_tokens = llama, ChatTemplate(llama), max_tokens
        self._sampling = {"temp" if name == "temperature" else name: value for name, value in sampling.items()}
        self._seed = int(self._sampling.pop("seed", llama_cpp.LLAMA_DEFAULT_SEED))  # the default draws a new one
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._history: list[Message] = []

    def clear(self) -> None:
        self._history = []

    def ask(self, words: str) -> tuple[Reply, Generator[str, None, None]]:
        """Return the reply's record and its text in pieces. Close the pieces to cut it short."""
        question = {"role": "user", "content": words}
        context = self._llama.n_ctx()
        forgotten, prompt = 0, self._prompt(0, question)
        if len(prompt) > context - min(self._max_tokens or context, context * _LEAST_ROOM):
            while 2 * forgotten < len(self._history) and len(prompt) > context * (1 - _ROOM_AFTER_FORGETTING):
                forgotten += 1
                prompt = self._prompt(forgotten, question)
        if len(prompt) >= context:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, but the context holds {context}. Use a larger --ctx."
            )
        reply = Reply(prompt, forgotten)
        return reply, self._stream(question, reply)

    def _prompt(self, forgotten: int, question: Message) -> list[int]:
        return self._template.tokens([*self._system, *self._history[2 * forgotten :], question])

    def _stream(self, question: Message, reply: Reply) -> Generator[str, None, None]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character may span tokens
        try:
            for token in self._tokens(reply):
                piece = decoder.decode(self._llama.detokenize([token]))
                reply.text += piece
                yield piece
        finally:
            if reply.tokens:
                answer = {"role": "assistant", "content": reply.text}
                self._history = [*self._history[2 * reply.forgotten_turns :], question, answer]

    def _tokens(self, reply: Reply) -> Iterator[int]:
        llama = self._llama
        llama.set_seed(self._seed)
        room = llama.n_ctx() - len(reply.prompt)
        reused_before, started = llama.counters.reused_tokens, time.perf_counter()
        with contextlib.closing(llama.generate(reply.prompt, **self._sampling)) as tokens:  # type: ignore[arg-type]
            for token in itertools.islice(tokens, min(room, self._max_tokens or room)):
                elapsed = time.perf_counter() - started
                if not reply.tokens:
                    reply.first_token_s, reply.reused_tokens = elapsed, llama.counters.reused_tokens - reused_before
                if llama_cpp.llama_vocab_is_eog(llama._model.vocab, token):
                    reply.ending = "stop"
                    return
                reply.tokens += 1
                reply.decode_s = elapsed - reply.first_token_s
                yield token
        reply.ending = "limit" if reply.tokens == self._max_tokens else "context"
