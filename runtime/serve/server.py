"""Starting a server, and proving that it works. `listening` and `prove` serve for a router's models too.

With a GPU, a prompt longer than one ubatch is run first, because a card's scratch memory grows only then. A failed
allocation in the log fails the launch, even if the server answers. A server with a key is ready only after it has
refused a request without it, since a wrapper script may have kept the key from it.
"""

import contextlib
import random
import time
from collections.abc import Callable, Iterator

import httpx

from fit.plan import Plan
from gguf_tools.errors import EngineError
from runtime.rigs.rpc import require_workers
from runtime.serve.child import Child, OutOfMemoryError, ProcessSpec
from runtime.serve.client import client_for, explained
from runtime.serve.endpoint import Endpoint
from runtime.serve.engines import Service, server_process
from runtime.serve.retry import with_more_room

POLL_S = 0.05
_KEY_CHECK_S = 30.0
_CHECKPOINT_TOKENS = 8  # llama-server splits a few tokens off the end of a prompt (server-context.cpp, do_checkpoint)

OnLine = Callable[[str], None]


@contextlib.contextmanager
def listening(spec: ProcessSpec, endpoint: Endpoint, on_line: OnLine, deadline: float | None = None) -> Iterator[Child]:
    """Yield a server that is healthy and, if it has a key for its clients, has refused a request without it.

    Raise TimeoutError if `time.monotonic()` passes the deadline first.
    """
    with Child(spec, on_line) as child:
        with client_for(endpoint, 1) as client:
            while not _healthy(client):
                child.check()
                if deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(POLL_S)
        child.check()
        if endpoint.key and not endpoint.private:
            _require_refusal(child, endpoint)
        yield child


def _healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").status_code != httpx.codes.SERVICE_UNAVAILABLE
    except httpx.TransportError:
        return False


def _require_refusal(child: Child, endpoint: Endpoint) -> None:
    with explained(child), client_for(endpoint, _KEY_CHECK_S) as client:
        del client.headers["Authorization"]
        status = client.post("/v1/chat/completions", json={}).status_code
    if status != httpx.codes.UNAUTHORIZED:
        raise EngineError(
            "The server let in a request without the API key, so it was stopped. It reads the key from its standard "
            "input (on Windows, from LLAMA_API_KEY): a wrapper script must pass that on, and all of its arguments."
        )


def some_tokens(plan: Plan, count: int) -> list[int]:
    """Return the same tokens every time, from the middle of the vocabulary, where there are no control tokens."""
    size = plan.job.model.vocab_size
    return random.Random(0).choices(range(size // 4, size // 2), k=count)


def trial_prompt(plan: Plan) -> list[int]:
    """A GPU's scratch pool grows at the first full ubatch, so a short prompt would prove too little there."""
    settings = plan.launch.settings
    count = _CHECKPOINT_TOKENS
    if plan.launch.placement.devices:
        count += settings.ubatch_tokens
    if settings.embeddings:  # an input is one ubatch at most
        count = min(count, settings.ubatch_tokens)
    return some_tokens(plan, min(count, settings.n_ctx_seq - _CHECKPOINT_TOKENS, plan.job.model.context_length - 2))


def prove(child: Child, endpoint: Endpoint, plan: Plan, model: str | None = None) -> None:
    """Have the server answer a real request of the plan's kind. `model` picks one of a router's."""
    settings = plan.launch.settings
    prompt = trial_prompt(plan)
    request: dict[str, object]
    if settings.reranking:
        document = " ".join(["a"] * (len(prompt) // 2))  # half, for the template's tokens
        route, request = "/v1/rerank", {"query": "a", "documents": [document]}
    elif settings.embeddings:
        # llama-server's own route also takes a model without pooling.
        route, request = "/embeddings", {"input": prompt}
    else:
        route, request = "/v1/completions", {"prompt": prompt, "max_tokens": 2, "temperature": 0}
    if model:
        request["model"] = model
    with explained(child), client_for(endpoint) as client:
        client.post(route, json=request).raise_for_status()


@contextlib.contextmanager
def started(plan: Plan, service: Service, on_line: OnLine, deadline: float | None = None) -> Iterator[Child]:
    """Yield a server that has loaded the plan and, unless only rigfit will call it, has answered a request."""
    require_workers(plan.job.rig, plan.launch.placement)
    with listening(server_process(plan, service), service.endpoint, on_line, deadline) as child:
        if not service.endpoint.private:
            prove(child, service.endpoint, plan)
        yield child


@contextlib.contextmanager
def serving(
    plan: Plan, service: Service, on_line: OnLine, on_retry: Callable[[EngineError, Plan], None]
) -> Iterator[tuple[Child, Plan]]:
    """Yield a started server and its plan: a new one, if the first ran out of memory."""
    with contextlib.ExitStack() as stack:
        try:
            child = stack.enter_context(started(plan, service, on_line))
        except OutOfMemoryError as error:
            plan = with_more_room(plan, error, service.program)
            on_retry(error, plan)
            child = stack.enter_context(started(plan, service, on_line))
        yield child, plan
