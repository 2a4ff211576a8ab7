"""An engine in a process of its own, which is watched, and which never outlives rigfit."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

from fit.launch import NumaPolicy
from gguf_tools.errors import EngineError
from runtime.rigs.numa import apply_policy

STOP_GRACE_S = 5.0  # llama-server waits for open streams before it exits
_PR_SET_PDEATHSIG = 1  # linux/prctl.h
_KILLED = -9  # by the kernel's out-of-memory killer, most likely
_NO_MEMORY = re.compile(
    # The engine's wordings: ggml-alloc.c, llama-model.cpp, ggml-cuda.cu, and Vulkan's result codes.
    r"out of memory|(failed|unable) to allocate|ErrorOutOf\w+Memory|bad_alloc|insufficient memory|MemoryError"
    r"|free now, and the plan needs",  # runtime/python_engine/devices.py, which looks before the engine tries
    re.IGNORECASE,
)
# What the engine does without at no cost in memory, and a model's metadata.
_HARMLESS = re.compile(r"pinned memory|async uploads|using host copies|, reserving|: - kv +\d|general\.name")
# Pages of usage follow it (common/arg.cpp), so it is not among the last words.
_REFUSAL = re.compile(r"error(: invalid argument| while handling (argument|environment variable))")


def tells_of_no_memory(line: str) -> bool:
    return bool(_NO_MEMORY.search(line)) and not _HARMLESS.search(line)


class OutOfMemoryError(EngineError):
    """An allocation failed while the model was loaded or first used."""

    def __init__(self, lines: Sequence[str]) -> None:
        super().__init__(f"The engine ran out of memory: {lines[0]}")
        self.lines = tuple(lines)


@dataclass(frozen=True)
class ProcessSpec:
    command: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    stdin: str = field(default="", repr=False)  # for what must not show in a process list
    numa: NumaPolicy | None = None  # to apply here, in place of numactl
    secret: str | None = field(default=None, repr=False)


def _preparation(numa: NumaPolicy | None) -> Callable[[], None] | None:
    """Return what the new process does before it becomes the engine. Only Linux has these calls."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # for when rigfit is killed with no chance to clean up
        if os.getppid() != parent:
            os._exit(1)
        if numa:
            apply_policy(numa)

    return prepare


class Child:
    """Use it in a `with` block, on a thread that lasts as long as it does: Linux ties the kill to that thread."""

    def __init__(self, invocation: ProcessSpec, on_line: Callable[[str], None]) -> None:
        self._invocation, self._on_line = invocation, on_line
        self._tail: deque[str] = deque(maxlen=6)
        self._refusal: str | None = None
        self._no_memory: deque[str] = deque(maxlen=50)
        try:
            self._process = subprocess.Popen(
                invocation.command,
                env=invocation.env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # a group of its own, so that a wrapper script's children are stopped too
                preexec_fn=_preparation(invocation.numa),
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise EngineError(f"Could not start {invocation.command[0]}: {error}") from None
        self._reader = threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True)
        self._reader.start()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:  # if it has died, `check` says why
            pipe.write(invocation.stdin.encode())

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._signal(gently=True)
            self.wait(STOP_GRACE_S)
        finally:
            self._signal(gently=False)
            self.wait()

    def wait(self, timeout: float | None = None) -> int | None:
        """Return the exit status once all output is read, or None if it still runs."""
        try:
            status = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        self._reader.join(1)
        return status

    def check(self) -> None:
        """Raise if it has exited, or if an allocation has failed: a server may answer all the same, for a while."""
        if self.wait(0) is not None or self._no_memory:
            self.wait(0.2)  # the lines that follow name the device
            raise self.failure()

    def failure(self) -> EngineError:
        status = self._process.returncode
        if self._no_memory:
            return OutOfMemoryError(list(self._no_memory))
        if status == _KILLED:
            return OutOfMemoryError(["it was killed, as the kernel does when RAM runs out"])
        if self._refusal:
            return EngineError(f"llama-server refused its arguments: {self._refusal}")
        how = f"with status {status}" if status is None or status >= 0 else f"on {signal.Signals(-status).name}"
        return EngineError("\n  ".join([f"The engine stopped {how}. Its last words:", *self._tail]))

    def _signal(self, *, gently: bool) -> None:
        if sys.platform == "win32":
            self._process.kill()
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGTERM if gently else signal.SIGKILL)

    def _read(self, output: IO[bytes]) -> None:
        secret = self._invocation.secret
        # A model may be called anything, "out of memory" too.
        paths = [word for word in self._invocation.command if os.sep in word]
        with output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                line = line.replace(secret, "[API key]") if secret else line
                self._tail.append(line)
                if _REFUSAL.match(line):
                    self._refusal = line
                if tells_of_no_memory(re.sub("|".join(map(re.escape, paths)), "", line)):
                    self._no_memory.append(line)
                with contextlib.suppress(OSError):  # a closed log must not leave the engine blocked on its pipe
                    self._on_line(line)
