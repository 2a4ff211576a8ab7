"""`rigfit run`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from fit.llamacpp.engine import Engine
from gguf_tools.errors import InputError
from rigfit.cli.launching import Replan, SourceArgument, plan_to_launch
from rigfit.cli.options import RequestOptions, RigOptions, SamplingOptions, grouped
from rigfit.views import run as view
from runtime.engine.bindings import find_bindings
from runtime.python_engine.load import load_llama, require_engine, require_python_features

if TYPE_CHECKING:
    from runtime.python_engine.chat import Chat

_INTERRUPTED = 130  # what a shell reports for Ctrl-C


@grouped
def run(
    source: SourceArgument,
    rig: RigOptions,
    request: RequestOptions,
    sampling: SamplingOptions,
    prompt: Annotated[
        str | None, typer.Option("--prompt", metavar="TEXT", help="Answer this. Default: read a pipe, or chat.")
    ] = None,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="A system prompt.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option("--max-tokens", metavar="N", min=1, help="The longest that a reply may be.")
    ] = None,
    replan: Replan = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the engine's log on stderr.")] = False,
) -> None:
    """Answer a prompt, or chat, with a model or preset placed as planned. Only replies go to stdout."""
    # These come before a download that may take hours.
    chosen = sampling.resolve()
    require_python_features(request.resolve())
    if (bindings := find_bindings()) is None or not bindings.tested:
        require_engine(rig.resolve())
    plan, preset_sampling = plan_to_launch(source, rig, request, Engine(python=True), replan=replan)
    prompt = _single_prompt(prompt)
    view.show_ignored_flags(plan)
    with view.loading(plan, show_bar=not verbose) as on_progress:
        llama = load_llama(plan, on_progress=on_progress, on_log=view.show_log if verbose else None)

    from runtime.python_engine.chat import Chat
    from runtime.python_engine.engine_log import before_abort

    before_abort(view.show_abort_and_exit)
    with contextlib.closing(llama):
        chat = Chat(llama, {**preset_sampling, **chosen}, system, max_tokens)
        if prompt is None:
            _converse(chat)
        elif not _answer(chat, prompt):
            raise typer.Exit(_INTERRUPTED)


def _single_prompt(prompt: str | None) -> str | None:
    """Return None if there is a person to chat with."""
    if prompt is None and sys.stdin is not None:
        if sys.stdin.isatty():
            return None
        prompt = sys.stdin.buffer.read().decode(errors="replace").removesuffix("\n")
    if not prompt or prompt.isspace():
        raise InputError("The prompt is empty. Give --prompt TEXT, pipe one in, or run this in a terminal to chat.")
    return prompt


def _answer(chat: "Chat", words: str) -> bool:
    """Return False if Ctrl-C cut the reply short."""
    reply, pieces = chat.ask(words)
    view.show_forgotten(reply)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(pieces):
        view.show_pieces(pieces)
    view.show_ending(reply)
    return reply.ending != "interrupted"


def _converse(chat: "Chat") -> None:
    view.note("Ctrl-C stops a reply. /clear starts a new conversation. /exit or Ctrl-D leaves.")
    while (words := view.read_line()) not in (None, "/exit"):
        if words == "/clear":
            chat.clear()
        elif words:
            try:
                _answer(chat, words)
            except InputError as error:
                view.warn(str(error))


def register(app: typer.Typer) -> None:
    app.command()(run)
