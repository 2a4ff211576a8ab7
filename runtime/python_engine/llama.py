"""A Llama that takes the engine's own parameters, and keeps conversations in RAM."""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import llama_cpp
import numpy as np
from llama_cpp.llama_tokenizer import LlamaTokenizer

from gguf_tools.errors import InputError
from runtime.python_engine import engine_log
from runtime.python_engine.chat_template import ChatTemplate
from runtime.python_engine.prompt_cache.cache import Counters, PromptCache
from runtime.python_engine.prompt_cache.sequence import EngineSequence
from runtime.python_engine.prompt_cache.store import Bytes, Conversation
from runtime.python_engine.prompt_cache.turns import read_turns


class _Overlaid:
    """An attribute for one of the engine's structs, which has the planned fields whenever it is read.

    Llama's constructor makes each struct, fills it and loads with it, and has no hook in between.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, llama: "PlannedLlama", struct: ctypes.Structure) -> None:
        vars(llama)[self._name] = struct

    def __get__(self, llama: "PlannedLlama | None", owner: type) -> Any:
        if llama is None:
            return self
        struct = vars(llama)[self._name]
        for field, value in llama._planned[self._name].items():
            setattr(struct, field, value)
        return struct


class _Tokenizer(LlamaTokenizer):
    """The original garbles a token of over 32 bytes, and asks the engine again for the whole reply at every token."""

    def __init__(self, llama: llama_cpp.Llama) -> None:
        super().__init__(llama)
        self._pieces: dict[tuple[int, bool], bytes] = {}

    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        text = b"".join([self._pieces.get((token, special)) or self._piece(token, special) for token in tokens])
        return text.removeprefix(b" ") if len(tokens) and tokens[0] == self._model.token_bos() else text

    def _piece(self, token: int, special: bool, room: int = 32) -> bytes:
        buffer = ctypes.create_string_buffer(room)
        size = llama_cpp.llama_token_to_piece(self._model.vocab, token, buffer, room, 0, special)
        if size < 0:
            return self._piece(token, special, -size)
        return self._pieces.setdefault((token, special), buffer.raw[:size])


class PlannedLlama(llama_cpp.Llama):
    model_params: Any = _Overlaid()
    context_params: Any = _Overlaid()

    def __init__(
        self, path: str, model_fields: Mapping[str, object], context_fields: Mapping[str, object], **arguments: Any
    ) -> None:
        self._planned = {"model_params": model_fields, "context_params": context_fields}
        try:
            super().__init__(path, **arguments)
        except BaseException:
            self.close()  # or the traceback would keep the weights on the cards
            raise
        if not arguments.get("tokenizer"):
            self.tokenizer_ = _Tokenizer(self)
        self.tokens_at_once = self.n_batch  # Python sees Ctrl-C only between calls into the engine
        self.before_batch: Callable[[], None] = lambda: None  # it may raise, to end the work
        self._sequence = EngineSequence(self.model, self.ctx)
        self._turn = 0
        self._turn_lock = threading.RLock()  # an abandoned reply is ended by whichever thread collects it

    @property
    def verbose(self) -> bool:
        # A quiet Llama sends the process's stdout and stderr to the null device while the weights load, and with them
        # the progress bar and the engine's last words.
        return self._verbose or not hasattr(self, "_model")

    @verbose.setter
    def verbose(self, value: bool) -> None:
        self._verbose = value

    @property
    def counters(self) -> Counters:
        return self._keeper.counters

    def add_adapters(self, paths: Sequence[Path]) -> None:
        """Llama takes only one, and turns mmap off for it. The engine frees them with the model."""
        adapters = [llama_cpp.llama_adapter_lora_init(self.model, os.fsencode(path)) for path in paths]
        array = (llama_cpp.llama_adapter_lora_p_ctypes * len(paths))(*filter(None, adapters))
        scales = (ctypes.c_float * len(paths))(*[self.lora_scale] * len(paths))
        if not all(adapters) or llama_cpp.llama_set_adapters_lora(self.ctx, array, len(paths), scales):
            raise engine_log.failure("loading a LoRA adapter", "it does not suit this model")

    def keep_conversations(self, budget: float, checkpoints: int, save: Literal["lazy", "eager"]) -> None:
        turns = read_turns(ChatTemplate(self), self._model.token_get_attr)
        self._keeper = PromptCache(self._sequence, turns, budget, checkpoints, save)
        self._stack.callback(self._keeper.release)

    def conversations(self) -> Iterator[tuple[Conversation, Bytes]]:
        """Yield each conversation with its state, the latest first."""
        return self._keeper.conversations(self._input_ids)

    def take_conversation(self, conversation: Conversation, state: Bytes, *, live: bool) -> bool:
        """Put one from `conversations` in RAM or, if `live`, in place of the current one. Return whether it fits."""
        length = len(conversation.tokens)
        if length > self._n_ctx:
            return False
        if not live:
            return self._keeper.add(conversation, state)
        self.n_tokens = 0
        if self._keeper.make_live(conversation, state):
            self.input_ids[:length] = conversation.tokens
            self.n_tokens = length
        return self.n_tokens == length

    def forget_conversation(self) -> None:
        """Drop the current one, without saving it."""
        self._keeper.forget_live()
        self.n_tokens = 0

    def n_ctx(self) -> int:
        """Return the context of one conversation. The engine's total is that of all the plan's sequences."""
        return int(llama_cpp.llama_n_ctx_seq(self.ctx))

    def eval(self, tokens: Sequence[int]) -> None:
        if self.n_tokens != self._sequence.length:  # the caller has rewound, or was interrupted
            wanted = self.n_tokens
            self.n_tokens = self._keeper.rewind(self._input_ids, wanted)
            tokens = [*self.input_ids[self.n_tokens : wanted].tolist(), *tokens]
        if self.n_tokens + len(tokens) > self._n_ctx:
            raise InputError(f"{self.n_tokens + len(tokens)} tokens do not fit in the context of {self._n_ctx}.")
        try:
            for start in range(0, len(tokens), self.tokens_at_once):
                self.before_batch()
                super().eval(tokens[start : start + self.tokens_at_once])
        except RuntimeError as error:
            self.forget_conversation()  # a batch that failed may have been half applied
            raise engine_log.failure("computing", error) from None

    def generate(
        self, tokens: Sequence[int], *sampling: Any, reset: bool = True, **more_sampling: Any
    ) -> Generator[int, Sequence[int] | None, None]:
        if not reset or not len(tokens):
            yield from super().generate(tokens, *sampling, reset=reset, **more_sampling)  # type: ignore[misc]
            return
        with self._turn_lock:
            turn = self._turn = self._turn + 1
            rest = self._resume(list(tokens))
        try:
            yield from super().generate(rest, *sampling, reset=False, **more_sampling)  # type: ignore[misc]
        finally:
            with self._turn_lock:
                if turn == self._turn and self.ctx is not None:
                    self._keeper.end_turn(self._input_ids)

    def _resume(self, prompt: list[int]) -> list[int]:
        """Restore what is known of the prompt, compute it as far as its last checkpoint, and return the rest."""
        known, self.n_tokens = self._input_ids, 0  # were this interrupted, the engine might hold another conversation
        start, checkpoints = self._keeper.begin_turn(known, np.array(prompt, np.intc))
        self.input_ids[:start] = prompt[:start]
        self.n_tokens = start
        for first, last in itertools.pairwise([start, *checkpoints]):
            self.eval(prompt[first:last])
            self._keeper.checkpoint()
        return prompt[self.n_tokens :]

    def __getstate__(self) -> NoReturn:
        raise TypeError("A copy of this Llama would lose its placement. Load the plan again instead.")
