"""`rigfit check`: what a hand-written llama-server command or launch script would do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import typer

from fit.check.shell.invocation import read_words
from fit.hardware.rig import Rig
from fit.quantities import parse_context, parse_size
from fit.request import Request
from gguf_tools.errors import InputError
from rigfit.cli.options import Json, LlamaServer, RigOptions, grouped
from rigfit.views.check import better_json, show_better
from rigfit.views.console import print_json
from rigfit.views.plan import show_plan
from runtime.check import check, improve, open_script
from runtime.engine.llama_server import find_llama_server, read_engine


def register(app: typer.Typer) -> None:
    app.command("check")(_check)


@grouped
def _check(
    rig: RigOptions,
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- LLAMA-SERVER-ARGS]", help="The command, after `--`.")
    ] = None,
    script: Annotated[
        str | None, typer.Option("--script", metavar="FILE", help="A launch script. It is read, never run.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Stands in for the model that the command names.")
    ] = None,
    depth: Annotated[
        str | None, typer.Option("--depth", metavar="N", help="Predict the speed with N tokens in the context.")
    ] = None,
    margin: Annotated[
        str | None, typer.Option("--margin", metavar="SIZE", help="Left free on each GPU, in place of the allowance.")
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Estimate only: skip the engine's count.")] = False,
    llama_server: LlamaServer = None,
    as_json: Json = False,
) -> None:
    """Report on a llama-server command or launch script: memory, speed and mistakes."""
    if bool(args) == (script is not None):
        raise InputError(
            "Give either --script FILE, or llama-server's arguments: rigfit check -- -m model.gguf -ngl 99"
        )
    invocation = read_words(args or ()) if script is None else open_script(script)
    request = Request(margin=None if margin is None else parse_size(margin, "--margin"), verify=not no_verify)
    tokens = _depth(depth)

    def find_rig(servers: Sequence[str]) -> Rig:
        return replace(rig, rpc=list(dict.fromkeys([*servers, *(rig.rpc or ())]))).resolve(llama_server)

    checked = check(
        invocation, find_rig, read_engine(find_llama_server(llama_server)), request, model=model, depth=tokens
    )
    better = None if script is None else improve(checked, tokens)
    if as_json:
        print_json(checked.plan.to_dict() | ({} if script is None else {"better": better and better_json(better)}))
    else:
        show_plan(checked.plan, command=False)
        if script is not None:
            show_better(better, checked.plan)
    raise typer.Exit(0 if checked.plan.fits else 1)


def _depth(text: str | None) -> int | None:
    if text is None or text.strip() == "0":
        return text if text is None else 0
    try:
        if isinstance(tokens := parse_context(text), int):
            return tokens
    except InputError:
        pass
    raise InputError(f"--depth: {text[:40]!r} is not a number of tokens, such as 0, 4096 or 32k.")
