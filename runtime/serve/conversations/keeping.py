"""Restoring a server's conversations when it is ready, and saving them when it is stopped."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import httpx

from fit.codes import Code
from fit.findings import Finding, warning
from fit.llamacpp.engine import Engine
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
    """If some cannot be saved, those of the last stop fill the room that is left."""
    saved: dict[str, Saved] = {}
    try:
        room = store.room()

        def keep(conversation: Saved) -> bool:
            sizes = map(store.size_of, {**saved, conversation.filename: conversation}.values())
            fits = sum(sizes) <= room
            if fits:
                saved.setdefault(conversation.filename, conversation)
            return fits

        try:
            for written in holder.save(log.prompts):
                if not keep(store.adopt(written)):
                    raise UnusableError(f"the oldest are over the limit of {show_size(room)}")
        except (UnusableError, httpx.HTTPError) as error:
            tell(warning(Code.CONVERSATIONS_SKIPPED, f"Not every conversation was saved: {error}."))
            for conversation in earlier:
                keep(Saved(filename=conversation.filename, slot=None))
        store.commit(list(saved.values()), log.prompts if saved else [])
        tell(Finding(Code.CONVERSATIONS_KEPT, f"Saved {_described(store, list(saved.values()))} to {store.folder}."))
    except OSError as error:
        tell(warning(Code.CONVERSATIONS_SKIPPED, f"The conversations could not be saved: {error}."))
    finally:
        log.collect()


def _described(store: Store, conversations: Sequence[Saved]) -> str:
    noun = "conversation" if len(conversations) == 1 else "conversations"
    return f"{len(conversations)} {noun} ({show_size(sum(map(store.size_of, conversations)))})"
