"""Chat replies from llama-cpp-python, in this process."""

import codecs
import contextlib
import itertools
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import llama_cpp

from runtime.chat import Message, Reply
from runtime.python_engine.chat_template import ChatTemplate
from runtime.python_engine.llama import PlannedLlama


class PythonResponder:
    def __init__(self, llama: PlannedLlama, sampling: Mapping[str, float]) -> None:
        """`sampling` has the names of Llama.create_completion."""
        self.n_ctx = llama.n_ctx()
        self._llama = llama
        self._template = ChatTemplate(llama)
        self._sampling: dict[str, Any] = dict(sampling)
        self._seed = int(self._sampling.pop("seed", llama_cpp.LLAMA_DEFAULT_SEED))  # the default draws a new one
        if "temperature" in self._sampling:
            self._sampling["temp"] = self._sampling.pop("temperature")

    def tokenize(self, messages: Sequence[Message]) -> list[int]:
        return self._template.tokens(messages)

    def respond(self, reply: Reply) -> Generator[str, None, None]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character may span tokens
        for token in self._tokens(reply):
            piece = decoder.decode(self._llama.detokenize([token]))
            reply.text += piece
            yield piece

    def _tokens(self, reply: Reply) -> Iterator[int]:
        llama = self._llama
        llama.set_seed(self._seed)
        room = self.n_ctx - len(reply.prompt)
        reused_before = llama.counters.reused_tokens
        started = time.perf_counter()
        with contextlib.closing(llama.generate(reply.prompt, **self._sampling)) as tokens:
            for token in itertools.islice(tokens, min(room, reply.max_tokens or room)):
                elapsed = time.perf_counter() - started
                if not reply.tokens:
                    reply.first_token_s = elapsed
                    reply.reused_tokens = llama.counters.reused_tokens - reused_before
                if llama_cpp.llama_vocab_is_eog(llama._model.vocab, token):
                    reply.ending = "stop"
                    return
                reply.tokens += 1
                reply.decode_s = elapsed - reply.first_token_s
                yield token
        reply.cut_off()
