"""The one thread that calls the engine. Requests take turns on it, and one whose client has gone is dropped."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from runtime.python_engine.llama import PlannedLlama

T = TypeVar("T")
_END = object()


class EngineThread:
    def __init__(self, llama: PlannedLlama) -> None:
        self._llama = llama
        self._thread = ThreadPoolExecutor(1)
        self._clients: dict[asyncio.Task[None], threading.Event] = {}  # each event drops that client's work

    async def results(self, request: Request, work: Callable[[], Iterable[T]]) -> AsyncIterator[T]:
        """Yield what the work yields, as it comes. A client that reads slowly does not hold up the engine."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Any] = asyncio.Queue()
        dropped = self._watch(request)

        def require_client() -> None:
            if dropped.is_set():
                raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The server is stopping.")

        def run() -> None:
            require_client()
            self._llama.before_batch = require_client
            for result in work():
                loop.call_soon_threadsafe(queue.put_nowait, result)

        running = loop.run_in_executor(self._thread, run)
        running.add_done_callback(lambda done: queue.put_nowait(done.exception() or _END))
        while (result := await queue.get()) is not _END:
            if isinstance(result, BaseException):
                raise result
            yield result

    async def result(self, request: Request, work: Callable[[], T]) -> T:
        (result,) = [result async for result in self.results(request, lambda: [work()])]
        return result

    def drop_all(self) -> None:
        """End the work of every request so far, after the batch that is being computed."""
        for dropped in self._clients.values():
            dropped.set()

    def _watch(self, request: Request) -> threading.Event:
        """Return an event that is set once the client has hung up, or has had its whole reply."""

        async def until_gone() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        watch = asyncio.create_task(until_gone())
        self._clients[watch] = threading.Event()
        watch.add_done_callback(lambda done: self._clients.pop(done).set())
        return self._clients[watch]
