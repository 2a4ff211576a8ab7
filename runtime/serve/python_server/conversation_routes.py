"""The routes by which rigfit has the conversations in RAM written to files, and read back."""

import uuid
from pathlib import Path

from fastapi import APIRouter, Request
from pydantic import Field

from gguf_tools.errors import InputError
from runtime.python_engine.llama import PlannedLlama
from runtime.python_engine.prompt_cache.files import read_conversation, write_conversation
from runtime.serve.python_server.bodies import Body
from runtime.serve.python_server.engine_thread import EngineThread


class _Save(Body):
    most_bytes: int


class _Restore(Body):
    filename: str = Field(pattern=r"^\w+$")
    live: bool  # into the engine itself, and not only into RAM


def conversation_routes(llama: PlannedLlama, engine: EngineThread, folder: Path) -> APIRouter:
    router = APIRouter(prefix="/conversations", include_in_schema=False)

    def write_all(room: int) -> dict[str, object]:
        filenames: list[str] = []
        for conversation, state in llama.conversations():
            room -= conversation.size + state.nbytes
            if room < 0:
                break
            filenames.append(uuid.uuid4().hex)
            write_conversation(folder / filenames[-1], conversation, state)
        return {"filenames": filenames, "complete": room >= 0}

    def read(body: _Restore) -> dict[str, object]:
        conversation, state = read_conversation(folder / body.filename)
        if not llama.take_conversation(conversation, state, live=body.live):
            raise InputError("it does not fit in the context, or in --cache-ram")
        return {}

    @router.post("/save")
    async def save(request: Request, body: _Save) -> dict[str, object]:
        """Write the latest conversations first. A reply that is under way is cut short, and saved as far as it got."""
        engine.drop_all()
        return await engine.result(request, lambda: write_all(body.most_bytes))

    @router.post("/restore")
    async def restore(request: Request, body: _Restore) -> dict[str, object]:
        return await engine.result(request, lambda: read(body))

    @router.post("/clear")
    async def clear(request: Request) -> None:
        await engine.result(request, llama.forget_conversation)

    return router
