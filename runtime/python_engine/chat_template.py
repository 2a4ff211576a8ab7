"""Messages to tokens, by the model's own template."""

from collections.abc import Sequence

import llama_cpp
from llama_cpp.llama_chat_format import CHATML_CHAT_TEMPLATE, Jinja2ChatFormatter

from gguf_tools.errors import InputError
from runtime.chat import Message


class ChatTemplate:
    def __init__(self, llama: llama_cpp.Llama) -> None:
        self._model = model = llama._model  # not the Llama, which holds this and must be freed when it is dropped
        begin, end = (
            model.token_get_text(token) if token >= 0 else "" for token in (llama.token_bos(), llama.token_eos())
        )
        # llama-server falls back on ChatML too.
        source = llama.metadata.get("tokenizer.chat_template", CHATML_CHAT_TEMPLATE)
        self._formatter = Jinja2ChatFormatter(source, eos_token=end, bos_token=begin)

    def tokens(
        self, messages: Sequence[Message], *, open_reply: bool = True, tools: Sequence[object] = ()
    ) -> list[int]:
        self._formatter.add_generation_prompt = open_reply
        try:
            text = self._formatter(messages=list(messages), tools=list(tools) or None).prompt  # type: ignore[arg-type]
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"The model's chat template refused this conversation: {error}") from error
        tokens: list[int] = self._model.tokenize(text.encode(errors="replace"), add_bos=False, special=True)
        begin = self._model.token_bos()
        return [begin, *tokens] if self._model.add_bos_token() and tokens[:1] != [begin] else tokens
