"""Restoring a server's conversations when it is ready, and saving them when it is stopped."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import httpx

from fit.codes import Code
from fit.engine import Engine
from fit.findings import Finding, warning
from fit.plan import Plan
from fit.units import show_size
from gguf_tools.errors import EngineError, InputError
from runtime.serve.child import Child
from runtime.serve.client import client_for
from runtime.serve.conversations.engines import Holder, PythonHolder, SlotHolder
from runtime.serve.conversations.identity import identity_of
from runtime.serve.conversations.prompt_log import PromptLog
from runtime.serve.conversations.store import Index, Saved, Store, UnusableError, open_store
from runtime.serve.endpoint import Endpoint

_MOST_REQUEST_S = 600.0  # to write or read tens of gigabytes
_CLASHING_FLAGS = ("--slot-save-path", "--log-prompts-dir", "--no-slots", "--sleep-idle-seconds")

Report = Callable[[Finding], None]


def store_for(
    plan: Plan, name: str | None, typed_flags: Sequence[str] = ()
) -> contextlib.AbstractContextManager[Store]:
    """Return the store to enter before the server starts. `name` is the preset's, if there is one."""
    engine = plan.job.engine
    if not engine.python:
        if not engine.saves_slots:
            raise InputError("This llama-server cannot save conversations. Use a newer one, or --engine python.")
        if clashing := [flag for flag in _CLASHING_FLAGS if flag in (*plan.launch.extra_args, *typed_flags)]:
            raise InputError(f"--keep-conversations does not work with {clashing[0]}. Leave out one of the two.")
    return open_store(name or os.path.realpath(plan.job.model.path), identity_of(plan, typed_flags))


@contextlib.contextmanager
def keeping(
    store: Store, child: Child, endpoint: Endpoint, engine: Engine, report: Report, model: str | None = None
) -> Iterator[None]:
    """Enter it once the model has answered, and leave it before the server is stopped.

    `model` picks one of a router's. `report` is told what was done, and what was skipped.
    """

    def tell(finding: Finding) -> None:
        with contextlib.suppress(OSError):  # a stop may be the terminal's closing
            report(finding)

    if not engine.python and not engine.logs_prompts:
        message = "This llama-server can save only the conversations in its slots, and not those that wait in RAM."
        tell(warning(Code.CONVERSATIONS_SKIPPED, message, "Use a newer one, which has --log-prompts-dir."))
    log = PromptLog(store.prompts_folder)
    with client_for(endpoint, _MOST_REQUEST_S) as client:
        holder = PythonHolder(client, store) if engine.python else SlotHolder(client, store, model)
        index = _read(store, tell)
        if index:
            store.sweep(index.conversations)  # what a stop that was cut short has left
        with child.muted():
            restored = _restore(store, index.conversations if index else [], holder, tell)
        log.prompts = index.prompts if index else []
        try:
            with log.collecting():
                yield
        finally:
            if child.running:
                tell(Finding(Code.CONVERSATIONS_KEPT, "Saving conversations. Ctrl-C stops without them."))
                with child.muted():
                    _save(store, holder, log, restored, tell)


def _read(store: Store, tell: Report) -> Index | None:
    try:
        return store.read()
    except UnusableError as error:
        tell(warning(Code.CONVERSATIONS_SKIPPED, f"The saved conversations are skipped: {error}."))
        return None


def _restore(store: Store, conversations: Sequence[Saved], holder: Holder, tell: Report) -> list[Saved]:
    """Return those that were restored. The oldest goes first, so that it is the first to make way again."""
    restored: list[Saved] = []
    try:
        with contextlib.suppress(UnusableError):
            holder.clear()
        for saved in reversed(conversations):
            try:
                store.require_whole(saved)
                holder.restore(saved)
                restored.insert(0, saved)
            except (UnusableError, OSError) as error:
                tell(warning(Code.CONVERSATIONS_SKIPPED, f"A saved conversation is skipped: {error}."))
    except httpx.HTTPError as error:
        store.commit([], [])  # or every start would fail in the same way
        raise EngineError(
            f"The server failed on a saved conversation ({error}). They are deleted: start it again."
        ) from None
    if restored:
        tell(Finding(Code.CONVERSATIONS_KEPT, f"Restored {_described(store, restored)} from {store.folder}."))
    return restored


def _save(store: Store, holder: Holder, log: PromptLog, earlier: Sequence[Saved], tell: Report) -> None:
    """If some cannot be saved, or a router's model has crashed and holds none, those of the last stop stay too."""
    try:
        room = store.room()
        saved, problem = _written(store, holder, log, room)
        if problem:
            tell(warning(Code.CONVERSATIONS_SKIPPED, f"Not every conversation was saved: {problem}."))
        for old in earlier if problem or not saved else ():
            if _bytes_of(store, [*saved.values(), old]) <= room:
                saved.setdefault(old.filename, Saved(filename=old.filename, slot=None))
        conversations = list(saved.values())
        store.commit(conversations, log.prompts if conversations else [])
        tell(Finding(Code.CONVERSATIONS_KEPT, f"Saved {_described(store, conversations)} to {store.folder}."))
    except OSError as error:
        tell(warning(Code.CONVERSATIONS_SKIPPED, f"The conversations could not be saved: {error}."))
    finally:
        log.collect()


def _written(store: Store, holder: Holder, log: PromptLog, room: int) -> tuple[dict[str, Saved], str]:
    """Return the conversations that the server wrote, by file name, and why that is not all of them."""
    saved: dict[str, Saved] = {}
    try:
        for conversation in map(store.adopt, holder.save(log.prompts)):
            if conversation.filename in saved:  # an idle slot's conversation is in RAM as well
                continue
            if _bytes_of(store, [*saved.values(), conversation]) > room:
                return saved, f"the oldest are over the limit of {show_size(room)}"
            saved[conversation.filename] = conversation
    except (UnusableError, httpx.HTTPError) as error:
        return saved, str(error) or "the server did not answer"
    return saved, ""


def _bytes_of(store: Store, conversations: Sequence[Saved]) -> int:
    return sum(map(store.size_of, conversations))


def _described(store: Store, conversations: Sequence[Saved]) -> str:
    noun = "conversation" if len(conversations) == 1 else "conversations"
    return f"{len(conversations)} {noun} ({show_size(_bytes_of(store, conversations))})"
