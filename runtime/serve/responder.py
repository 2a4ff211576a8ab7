"""Chat replies from a llama-server that rigfit has started."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import httpx

from gguf_tools.errors import InputError
from runtime.chat import Message, Reply
from runtime.serve.child import Child
from runtime.serve.client import events_in, explained, problem_in


class ServerResponder:
    """The sampling is the server's own, from its flags."""

    def __init__(self, child: Child, client: httpx.Client, n_ctx: int) -> None:
        self.n_ctx = n_ctx
        self._child = child
        self._client = client

    def tokenize(self, messages: Sequence[Message]) -> list[int]:
        with explained(self._child):
            rendered = self._client.post("/apply-template", json={"messages": _encodable(messages)})
            if rendered.is_error:
                raise InputError(f"The model's chat template refused this conversation: {problem_in(rendered)}")
            request = {"content": rendered.json()["prompt"], "add_special": True}
            return list(self._client.post("/tokenize", json=request).raise_for_status().json()["tokens"])

    def respond(self, reply: Reply) -> Generator[str, None, None]:
        """The server parts a model's reasoning from its answer. It is shown, but stays out of the history."""
        thinking = False
        for delta in self._deltas(reply):
            if thoughts := delta.get("reasoning_content"):
                yield thoughts if thinking else f"<think>\n{thoughts}"
                thinking = True
            if words := delta.get("content"):
                reply.text += words
                yield f"\n</think>\n\n{words}" if thinking else words
                thinking = False

    def _deltas(self, reply: Reply) -> Iterator[dict[str, Any]]:
        request = {"messages": _encodable(reply.messages), "stream": True, "timings_per_token": True, "id_slot": 0}
        if reply.max_tokens:
            request["max_tokens"] = reply.max_tokens
        with explained(self._child), self._client.stream("POST", "/v1/chat/completions", json=request) as response:
            for event in events_in(response):
                if timings := event.get("timings"):
                    _note_timings(reply, timings)
                for choice in event["choices"]:
                    yield choice["delta"]
                    if choice["finish_reason"] == "length":
                        reply.cut_off()
                    elif choice["finish_reason"]:
                        reply.ending = "stop"


def _note_timings(reply: Reply, timings: Mapping[str, Any]) -> None:
    reply.tokens = timings["predicted_n"]
    reply.reused_tokens = timings.get("cache_n", 0)
    reply.first_token_s = timings["prompt_ms"] / 1000
    reply.decode_s = timings["predicted_ms"] / 1000


def _encodable(messages: Sequence[Message]) -> list[Message]:
    """Bytes on a command line that are not UTF-8 arrive as lone surrogates, which cannot be sent."""
    return [message | {"content": message["content"].encode(errors="replace").decode()} for message in messages]
