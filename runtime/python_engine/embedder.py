"""A Llama for an embedding or reranking model."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from gguf_tools.errors import InputError
from runtime.python_engine import engine_log
from runtime.python_engine.llama import PlannedLlama


class PlannedEmbedder(PlannedLlama):
    @property
    def pools(self) -> bool:
        """Whether an input gives one vector, and not one for each of its tokens."""
        return self.pooling_type() != llama_cpp.LLAMA_POOLING_TYPE_NONE  # type: ignore[comparison-overlap]

    @property
    def ranks(self) -> bool:
        return self.pooling_type() == llama_cpp.LLAMA_POOLING_TYPE_RANK  # type: ignore[comparison-overlap]

    @property
    def longest_input(self) -> int:
        """The engine aborts on an input that is longer than a ubatch, or than the model's table of positions."""
        trained = self._model.n_ctx_train() or self.n_ctx()
        return min(llama_cpp.llama_n_ubatch(self.ctx), self.n_ctx(), trained)

    def embed(
        self, input: str | list[str], normalize: bool = False, truncate: bool = True, return_count: bool = False
    ) -> Any:
        """As Llama's own, which reads past the end of a reranker's scores, and knows no limit but its batch."""
        texts = [input] if isinstance(input, str) else input
        inputs = [self.tokenize(text.encode()) for text in texts]
        if truncate:
            inputs = [tokens[: self.longest_input] for tokens in inputs]
        vectors = [self.embed_tokens(tokens, normalize=normalize).tolist() for tokens in inputs]
        output = vectors[0] if isinstance(input, str) else vectors
        return (output, sum(map(len, inputs))) if return_count else output

    def rank(self, query: str, documents: Sequence[str]) -> list[float]:
        """Return a reranker's score for each document, in the order given. The highest is the most relevant."""
        if not self.ranks:
            raise InputError("This model is not loaded as a reranker. If it is one, plan it with reranking=True.")
        return [float(self.embed_tokens(self.pair_tokens(query, document))[0]) for document in documents]

    def pair_tokens(self, query: str, document: str) -> list[int]:
        """Return a reranker's input (tools/server/server-common.cpp, format_prompt_rerank)."""
        if template := self.metadata.get("tokenizer.chat_template.rerank"):
            texts = {"{query}": query, "{document}": document}
            prompt = re.sub("{query}|{document}", lambda slot: texts[slot[0]], template)
            return self.tokenize(prompt.encode(), add_bos=False, special=True)
        model = self._model
        end = self.token_eos() if self.token_eos() >= 0 else model.token_sep()
        opening = [self.token_bos()] if model.add_bos_token() else []
        closing = [end] if model.add_eos_token() else []
        separator = [model.token_sep()] if llama_cpp.llama_vocab_get_add_sep(model.vocab) else []
        first, second = (self.tokenize(text.encode(), add_bos=False) for text in (query, document))
        return [*opening, *first, *closing, *separator, *second, *closing]

    def embed_tokens(self, tokens: Sequence[int], *, normalize: bool = False) -> NDArray[np.single]:
        """Return the input's vector, or a reranker's scores, or without pooling a row for each token."""
        if not 0 < len(tokens) <= self.longest_input:
            raise InputError(f"An input has {len(tokens)} tokens, but the model takes 1 to {self.longest_input}.")
        self.before_batch()
        if memory := llama_cpp.llama_get_memory(self.ctx):  # an encoder has none
            llama_cpp.llama_memory_clear(memory, False)
        self._batch.reset()  # type: ignore[no-untyped-call]
        self._batch.add_sequence(tokens, 0, logits_all=True)
        try:
            self._ctx.decode(self._batch)
        except RuntimeError as error:
            raise engine_log.failure("computing", error) from None
        vectors = self._outputs(len(tokens)).copy()
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.finfo(np.single).tiny)
        return vectors

    def eval(self, tokens: Sequence[int]) -> NoReturn:
        raise InputError("This model gives embeddings or scores, and no text. Call embed, create_embedding or rank.")

    def _outputs(self, count: int) -> NDArray[np.single]:
        width = llama_cpp.llama_model_n_embd_out(self.model)
        if not self.pools:
            return np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(self.ctx), (count, width))
        if self.ranks:
            width = llama_cpp.llama_model_n_cls_out(self.model)
        return np.ctypeslib.as_array(llama_cpp.llama_get_embeddings_seq(self.ctx, 0), (width,))
