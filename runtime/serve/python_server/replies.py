"""Generated pieces in OpenAI's JSON, whole or as the chunks of a stream."""

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from runtime.serve.python_server.generation import Ending, Piece

Json = dict[str, Any]


class TextReply:
    """The reply to /v1/completions."""

    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str) -> None:
        self._head = {"id": f"{self._ID}-{uuid.uuid4()}", "created": int(time.time()), "model": model}

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choices = []
        for choice, group in itertools.groupby(pieces, lambda piece: piece.choice):
            parts = list(group)
            text = "".join(part.text for part in parts)
            logprobs = tuple(entry for part in parts for entry in part.logprobs)
            joined = Piece(choice, text, logprobs, parts[-1].ending)
            choices.append(self._choice(joined) | self._whole_content(text))
        endings = [piece.ending for piece in pieces if piece.ending]
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": _usage(endings)}

    def chunk(self, piece: Piece) -> Json:
        return self._head | {"object": self._CHUNK, "choices": [self._choice(piece) | self._chunk_content(piece)]}

    def usage_chunk(self, endings: Sequence[Ending]) -> Json:
        return self._head | {"object": self._CHUNK, "choices": [], "usage": _usage(endings)}

    def _choice(self, piece: Piece) -> Json:
        return {
            "index": piece.choice,
            "logprobs": {"content": piece.logprobs} if piece.logprobs else None,
            "finish_reason": piece.ending and self._finish_reason(piece.ending),
        }

    def _finish_reason(self, ending: Ending) -> str:
        return ending.reason

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    def _chunk_content(self, piece: Piece) -> Json:
        return {"text": piece.text}


class ChatReply(TextReply):
    """The reply to /v1/chat/completions. If a function is called, the text is its arguments."""

    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, function: str | None) -> None:
        super().__init__(model)
        self._function = function
        self._opened: set[int] = set()  # the choices of a stream that have had their first chunk

    def _finish_reason(self, ending: Ending) -> str:
        return "tool_calls" if self._function is not None and ending.reason == "stop" else ending.reason

    def _whole_content(self, text: str) -> Json:
        return {"message": self._opening(text)}

    def _chunk_content(self, piece: Piece) -> Json:
        if piece.choice not in self._opened:
            self._opened.add(piece.choice)
            return {"delta": self._opening(piece.text)}
        if self._function is None:
            return {"delta": {"content": piece.text}}
        more = {"arguments": piece.text}
        return {"delta": {"tool_calls": [{"index": 0, "function": more}], "function_call": more}}

    def _opening(self, text: str) -> Json:
        if self._function is None:
            return {"role": "assistant", "content": text}
        function = {"name": self._function, "arguments": text}
        call = {"index": 0, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call], "function_call": function}


def _usage(endings: Sequence[Ending]) -> Json:
    prompt_tokens = sum(ending.prompt_tokens for ending in endings)
    tokens = sum(ending.tokens for ending in endings)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens,
        "total_tokens": prompt_tokens + tokens,
        "prompt_tokens_details": {"cached_tokens": sum(ending.reused_tokens for ending in endings)},
    }
