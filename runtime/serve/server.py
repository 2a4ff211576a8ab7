"""Starting a server, and proving that it works."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator

import httpx

from fit.plan import Plan
from gguf_tools.errors import EngineError
from runtime.rigs.rpc import require_workers
from runtime.serve.child import Child, OutOfMemoryError
from runtime.serve.endpoint import Endpoint
from runtime.serve.engines import Service, server_invocation
from runtime.serve.retry import with_more_room

POLL_S = 0.05
_CHECKPOINT_TOKENS = 8  # llama-server splits a few tokens off the end of a prompt (server-context.cpp, do_checkpoint)


def some_tokens(plan: Plan, count: int) -> list[int]:
    """Return the same tokens every time, from the middle of the vocabulary, where there are no control tokens."""
    size = plan.job.model.vocab_size
    return random.Random(0).choices(range(size // 4, size // 2), k=count)


def trial_prompt(plan: Plan) -> list[int]:
    """A GPU's scratch pool grows at the first full ubatch, so a short prompt would prove too little there."""
    settings = plan.launch.settings
    count = _CHECKPOINT_TOKENS + (settings.ubatch_tokens if plan.launch.placement.devices else 0)
    return some_tokens(plan, min(count, settings.n_ctx_seq - _CHECKPOINT_TOKENS, plan.job.model.context_length - 2))


def client_for(endpoint: Endpoint, timeout: float | None = None) -> httpx.Client:
    """A proxy in the environment must not see the key. Plain HTTP needs no certificates, which load slowly."""
    headers = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
    return httpx.Client(base_url=endpoint.url, headers=headers, timeout=timeout, trust_env=False, verify=False)


@contextlib.contextmanager
def started(
    plan: Plan, service: Service, on_line: Callable[[str], None], deadline: float | None = None
) -> Iterator[Child]:
    """Yield a server that has loaded its model. Raise TimeoutError if `time.monotonic()` passes the deadline first."""
    require_workers(plan.job.rig, plan.launch.placement)
    with Child(server_invocation(plan, service), on_line) as child, client_for(service.endpoint, 1) as client:
        while not _healthy(client):
            child.check()
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(POLL_S)
        child.check()
        yield child


@contextlib.contextmanager
def serving(
    plan: Plan, service: Service, on_line: Callable[[str], None], on_retry: Callable[[EngineError, Plan], None]
) -> Iterator[tuple[Child, Plan]]:
    """Yield a server that has answered a real request, and its plan: a new one, if the first ran out of memory."""
    with contextlib.ExitStack() as stack:
        try:
            child = stack.enter_context(_proven(plan, service, on_line))
        except OutOfMemoryError as error:
            plan = with_more_room(plan, error, service.program)
            on_retry(error, plan)
            child = stack.enter_context(_proven(plan, service, on_line))
        yield child, plan


@contextlib.contextmanager
def _proven(plan: Plan, service: Service, on_line: Callable[[str], None]) -> Iterator[Child]:
    with started(plan, service, on_line) as child:
        prompt = trial_prompt(plan) if service.program else "Hello"
        with explained(child), client_for(service.endpoint) as client:
            client.post(
                "/v1/completions", json={"prompt": prompt, "max_tokens": 2, "temperature": 0}
            ).raise_for_status()
        yield child


@contextlib.contextmanager
def explained(child: Child) -> Iterator[None]:
    """Turn a failed request into the reason that the server's log gives."""
    try:
        yield
    except httpx.TimeoutException:
        raise TimeoutError from None
    except httpx.HTTPError as error:
        child.wait(1)
        child.check()
        reason = error.response.text[:300] if isinstance(error, httpx.HTTPStatusError) else error
        raise EngineError(f"The server loaded the model, but a request failed: {reason}") from None
    child.check()


def _healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").status_code != httpx.codes.SERVICE_UNAVAILABLE
    except httpx.TransportError:
        return False
