"""The process that runs llama-cpp-python's server on a planned model, without that server's costly defaults."""

import sys
from collections.abc import Mapping
from dataclasses import replace

import uvicorn
from fastapi import FastAPI
from llama_cpp import Llama
from llama_cpp.server.app import create_app
from llama_cpp.server.errors import RouteErrorHandler
from llama_cpp.server.model import LlamaProxy
from llama_cpp.server.settings import ModelSettings, ServerSettings
from starlette.middleware.cors import CORSMiddleware

from gguf_tools.errors import RigfitError
from runtime.python_engine.gateway import Completions, OriginGuard, explained, until_hang_up
from runtime.python_engine.load import load_llama
from runtime.serve.child import tells_of_no_memory
from runtime.serve.endpoint import Endpoint
from runtime.serve.handover import receive_order
from runtime.serve.server import trial_prompt


def build_app(llama: Llama, endpoint: Endpoint, alias: str, sampling: Mapping[str, float | int]) -> FastAPI:
    # The server has no argument for a loaded model, and would load its own with `logits_all` and `use_mlock` on.
    LlamaProxy.load_llama_from_model_settings = staticmethod(lambda settings: llama)  # type: ignore[method-assign]
    RouteErrorHandler.error_message_wrapper = lambda self, error, body=None: explained(error)  # type: ignore[method-assign, assignment, return-value]
    llama.generate = until_hang_up(llama.generate)  # type: ignore[method-assign]
    # `model_construct` does not read HOST, API_KEY and the like from the environment, as the constructors do.
    server = ServerSettings.model_construct(api_key=endpoint.key, interrupt_requests=False)
    model = ModelSettings.model_construct(model=llama.model_path, model_alias=alias)
    app: FastAPI = create_app(server_settings=server, model_settings=[model])
    for path in ("/health", "/v1/health"):
        app.get(path)(lambda: {"status": "ok"})
    app.user_middleware = [entry for entry in app.user_middleware if entry.cls is not CORSMiddleware]  # type: ignore[comparison-overlap]
    origins = endpoint.allowed_origins
    app.add_middleware(Completions, sampling=sampling)
    app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    if "*" not in origins:
        app.add_middleware(OriginGuard, origins=origins)
    return app


def _pass_on_failures(line: str) -> None:
    """The engine survives some failed allocations, and the process that watches this one must hear of those too."""
    if tells_of_no_memory(line) and ".gguf" not in line:
        sys.stderr.write(line)


def main() -> None:
    plan, order = receive_order()
    endpoint = Endpoint(**order["endpoint"])
    endpoint = replace(endpoint, origins=tuple(endpoint.origins))
    with endpoint.listen() as listener:  # before the load, so that nothing else takes the port meanwhile
        llama = load_llama(plan, save=order["save"], on_log=_pass_on_failures)
        llama.eval(trial_prompt(plan))  # this server takes no tokens as a prompt
        llama.reset()  # type: ignore[no-untyped-call]
        app = build_app(llama, endpoint, order["alias"], order["sampling"])
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1, proxy_headers=False)
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    try:
        main()
    except (RigfitError, OSError) as error:
        sys.exit(str(error))
