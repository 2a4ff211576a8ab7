"""The tokens that a grammar or a JSON schema allows next.

A process of its own follows the grammar, because the engine aborts or never returns on some: one that nests too
deeply, leads nowhere, or is so ambiguous that its states multiply. Such a grammar then costs only its own request.
"""

import base64
import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from gguf_tools.errors import EngineError, InputError
from runtime.serve.handover import module_command

_MOST_STEP_S = 10.0  # a large schema takes under a second for a token
_NO_CARDS = {"CUDA_VISIBLE_DEVICES": "-1", "GGML_VK_VISIBLE_DEVICES": ""}

Allowed = NDArray[np.bool_]  # for each token


class Grammars:
    """It follows one grammar at a time. Its process starts on first use, and again after a failure."""

    def __init__(self, model_path: str) -> None:
        self._model_path = model_path
        self._process: subprocess.Popen[bytes] | None = None

    def begin(self, grammar: str | Mapping[str, object]) -> Allowed:
        """Return the tokens that may come first. `grammar` is GBNF, or a JSON schema."""
        return self._ask({"grammar": grammar})

    def accept(self, token: int) -> Allowed:
        """Return the tokens that may follow this one."""
        return self._ask({"token": token})

    def _ask(self, question: Mapping[str, object]) -> Allowed:
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        limit = threading.Timer(_MOST_STEP_S, process.kill)
        limit.start()
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
        line = process.stdout.readline()
        limit.cancel()
        if not line.endswith(b"\n"):
            process.kill()
            process.communicate()
            raise InputError("llama.cpp cannot follow this grammar or schema. Make it simpler.")
        answer = json.loads(line)
        if "problem" in answer:
            raise InputError(answer["problem"])
        bits = np.frombuffer(base64.b64decode(answer["allowed"]), np.uint8)
        return np.unpackbits(bits, count=answer["count"]).astype(np.bool_)

    def _start(self) -> subprocess.Popen[bytes]:
        command = [*module_command("runtime.serve.python_server.grammar_worker"), self._model_path]
        pipe = subprocess.PIPE
        environment = {**os.environ, **_NO_CARDS}
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)
        assert process.stdout is not None
        if not process.stdout.readline():
            process.communicate()
            raise EngineError(f"The vocabulary of {self._model_path} could not be read again, to follow a grammar.")
        return process
