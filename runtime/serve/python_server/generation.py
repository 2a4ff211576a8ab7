"""Generating one choice, piece by piece."""

import codecs
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from runtime.python_engine.llama import PlannedLlama
from runtime.serve.python_server.grammar import Allowed, Grammars
from runtime.serve.python_server.tasks import Task

Logits = NDArray[np.single]


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length"]
    prompt_tokens: int
    reused_tokens: int
    tokens: int


@dataclass(frozen=True)
class Piece:
    choice: int
    text: str
    logprobs: tuple[dict[str, Any], ...] = ()
    ending: Ending | None = None  # on a choice's last piece


class _Steering:
    """The request's changes to the logits. The engine calls it, so it must not raise."""

    def __init__(self, task: Task, end_tokens: Sequence[int]) -> None:
        self.allowed: Allowed | None = None
        self.generated = 0
        self._task, self._end_tokens = task, list(end_tokens)

    def __call__(self, _: object, logits: Logits) -> Logits:
        logits = logits.copy()
        logits[list(self._task.bias)] += list(self._task.bias.values())
        if self.allowed is not None:
            logits[~self.allowed] = -np.inf
        elif self.generated < self._task.min_tokens:
            logits[self._end_tokens] = -np.inf
        return logits


class Generator:
    def __init__(self, llama: PlannedLlama) -> None:
        self._llama = llama
        self._grammars = Grammars(llama.model_path)

    def pieces(self, tasks: Sequence[Task]) -> Iterator[Piece]:
        for choice, task in enumerate(tasks):
            if task.prompt:
                yield from self._pieces_of(choice, task)
            else:  # as llama-server answers it
                yield Piece(choice, "", ending=Ending("length", 0, 0, 0))

    def _pieces_of(self, choice: int, task: Task) -> Iterator[Piece]:
        llama = self._llama
        reused_before = llama.counters.reused_tokens
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character may span tokens
        echo, held, count = task.echo, "", 0
        reason: Literal["stop", "length"] = "length"
        with contextlib.closing(self._tokens(task)) as tokens:  # type: ignore[type-var]
            for token in tokens:
                count += 1
                if self._ends(token):
                    reason = "stop"
                    break
                text, held = split_at_stop(held + decoder.decode(llama.detokenize([token])), task.stop)
                yield Piece(choice, echo + text, self._logprobs(token, task.top_logprobs))
                echo = ""
                if held.startswith(task.stop):
                    held, reason = "", "stop"
                    break
        ending = Ending(reason, len(task.prompt), llama.counters.reused_tokens - reused_before, count)
        yield Piece(choice, echo + held, ending=ending)

    def _tokens(self, task: Task) -> Iterator[int]:
        steering = _Steering(task, self._end_tokens if task.min_tokens else ())
        if task.grammar:
            steering.allowed = self._grammars.begin(task.grammar)
        steered = task.grammar or task.bias or task.min_tokens
        processors = llama_cpp.LogitsProcessorList([steering]) if steered else None
        self._llama.set_seed(task.seed)
        tokens = self._llama.generate(task.prompt, logits_processor=processors, **task.sampling)
        with contextlib.closing(tokens):
            for token in tokens:
                yield token
                steering.generated += 1
                if steering.generated == task.max_tokens:
                    return
                if task.grammar:
                    steering.allowed = self._grammars.accept(token)

    def _ends(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self._llama._model.vocab, token))

    @functools.cached_property
    def _end_tokens(self) -> list[int]:
        return list(filter(self._ends, range(self._llama.n_vocab())))

    def _logprobs(self, token: int, top: int | None) -> tuple[dict[str, Any], ...]:
        """Return the entry for the token that was just sampled, from the logits as the model gave them."""
        if top is None:
            return ()
        llama = self._llama
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
        logprobs = np.nan_to_num(llama.logits_to_logprobs(logits))

        def entry(token: int) -> dict[str, Any]:
            data = llama.detokenize([token], special=True)
            return {"token": data.decode(errors="replace"), "logprob": float(logprobs[token]), "bytes": list(data)}

        likeliest = np.argsort(-logprobs)[:top].tolist()
        return (entry(token) | {"top_logprobs": list(map(entry, likeliest))},)


def split_at_stop(text: str, stops: Sequence[str]) -> tuple[str, str]:
    """Return the text before the first stop string, or before what may yet become one, and the rest."""
    if whole := [text.index(stop) for stop in stops if stop in text]:
        return text[: min(whole)], text[min(whole) :]
    for start in range(len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start], text[start:]
    return text, ""
