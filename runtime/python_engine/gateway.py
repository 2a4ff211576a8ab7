"""ASGI middleware that makes llama-cpp-python's server answer as llama-server does."""

import asyncio
import contextlib
import ipaddress
import json
import sys
from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from fastapi.exceptions import RequestValidationError
from jinja2 import TemplateError
from llama_cpp.server.errors import RouteErrorHandler
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gguf_tools.errors import InputError

_COMPLETIONS = ("/v1/completions", "/v1/chat/completions")
_HANG_UP: ContextVar[asyncio.Task[None]] = ContextVar("hang_up")  # done once this request's client has gone

Generate = Callable[..., Generator[int, Any, None]]


def _problem(status: int, message: str, code: str | None = None) -> tuple[int, dict[str, object]]:
    kind = "invalid_request_error" if status < 500 else "internal_server_error"
    return status, {"message": message, "type": kind, "param": None, "code": code}


def _response(status: int, problem: dict[str, object]) -> JSONResponse:
    return JSONResponse({"error": problem}, status)


def _error(status: int, message: str) -> JSONResponse:
    return _response(*_problem(status, message))


def explained(error: BaseException) -> tuple[int, dict[str, object]]:
    """Return a status and an error body. The server's own is 500 for a client's mistake too, and clients retry that."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if any(pattern.search(str(error)) for pattern in RouteErrorHandler.pattern_and_formatters):
        return _problem(400, f"{error}. Shorten the prompt.", "context_length_exceeded")
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return _problem(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    if isinstance(error, ValueError | TemplateError | InputError):
        return _problem(400, str(error))
    sys.stderr.write(f"A request failed: {error!r}\n")
    return _problem(500, str(error) or repr(error))


def until_hang_up(generate: Generate) -> Generate:
    """The server notices a hang-up only in a stream. Else it writes on, while every other client waits."""

    def watched(*arguments: Any, **keywords: Any) -> Generator[int, Any, None]:
        with contextlib.closing(generate(*arguments, **keywords)) as tokens:
            for token in tokens:
                yield token
                if (hang_up := _HANG_UP.get(None)) and hang_up.done():
                    return

    return watched


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return address.is_loopback or address.is_unspecified


class OriginGuard:
    """Refuses web pages that were not allowed. CORS headers alone only hide the reply: the work is still done."""

    def __init__(self, app: ASGIApp, origins: tuple[str, ...]) -> None:
        self.app, self.origins = app, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._allows(scope):
            await _error(403, "Requests from this origin are not allowed. See --allow-origin.")(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _allows(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        # A page whose own name resolves to 127.0.0.1 counts as same-origin, but shows that name in Host.
        named = _is_local(name) or any(allowed.endswith(f"://{host}") for allowed in self.origins)
        if _is_local(scope["server"][0]) and not named:
            return False
        return not origin or origin in self.origins or origin.endswith(f"://{host}")


class Completions:
    """Puts a request in the server's terms, watches for its client to hang up, and gives a failed stream an error."""

    def __init__(self, app: ASGIApp, sampling: Mapping[str, float | int]) -> None:
        self.app, self.sampling = app, sampling

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or scope["path"] not in _COMPLETIONS:
            return await self.app(scope, receive, send)
        try:
            given = await Request(scope, receive).json()
        except ClientDisconnect:
            return None
        except ValueError:
            given = None
        if not isinstance(given, dict):
            return await _error(400, "The request's body must be a JSON object.")(scope, receive, send)
        try:
            unread: list[Message] = [{"type": "http.request", "body": json.dumps(self._filled(given)).encode()}]
        except InputError as error:
            return await _error(400, str(error))(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        reply, hang_up = _HeldReply(send), asyncio.create_task(_hang_up(receive))
        _HANG_UP.set(hang_up)
        try:
            await self.app(scope, replay, reply.send)
        except Exception as error:
            return await reply.fail(_response(*explained(error)), scope, receive)
        finally:
            hang_up.cancel()
        return await reply.flush()

    def _filled(self, given: dict[str, object]) -> dict[str, object]:
        body = {**self.sampling, **{key: value for key, value in given.items() if value is not None}}
        if "max_completion_tokens" in body:  # OpenAI's newer name, which this server would drop
            body.setdefault("max_tokens", body["max_completion_tokens"])
        if isinstance(messages := body.get("messages"), list):
            body["messages"] = [_plain(message) if isinstance(message, dict) else message for message in messages]
        return body


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """Agents send a developer's role, content in parts, and none beside a tool call. The server fails on each."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise InputError("The Python engine takes only text. Images and audio need llama-server and --mmproj.")
        content = "\n".join(part["text"] for part in content)
    role = "system" if message.get("role") == "developer" else message.get("role")
    return {key: value for key, value in message.items() if value is not None} | {"role": role, "content": content}


class _HeldReply:
    """Holds back a reply's status until it has content, and its end until the handler has returned.

    The server sends "200" before it looks at a streamed prompt, and ends the stream before it raises.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._held: list[Message] = []
        self._begun = False

    async def send(self, message: Message) -> None:
        self._held.append(message)
        if message.get("more_body"):
            await self.flush()

    async def flush(self) -> None:
        held, self._held, self._begun = self._held, [], True
        for message in held:
            await self._send(message)

    async def fail(self, error: JSONResponse, scope: Scope, receive: Receive) -> None:
        if self._begun:
            await self._send({"type": "http.response.body", "body": b"data: " + bytes(error.body) + b"\n\n"})
        else:
            await error(scope, receive, self._send)
