"""A process and all that it starts, none of which outlives rigfit, even if rigfit is killed."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

if sys.platform == "win32":
    import psutil

    _CREATE_SUSPENDED = 0x4
    _KILL_ON_JOB_CLOSE = 0x2000
    _EXTENDED_LIMIT_INFORMATION = 9
    _SET_QUOTA_AND_TERMINATE = 0x0101

    class _JobLimits(ctypes.Structure):
        """winnt.h, JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits. Only the flags are used."""

        _fields_ = (("times", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("rest", ctypes.c_uint32 * 31))

    class ProcessTree:
        """The processes share a job object, which Windows empties when its last handle is closed."""

        def __init__(self, command: Sequence[str], **keywords: Any) -> None:
            self._kernel = kernel = ctypes.WinDLL("kernel32", use_last_error=True)
            kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
            self._job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
            limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
            size = ctypes.sizeof(limits)
            if not kernel.SetInformationJobObject(self._job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), size):
                raise ctypes.WinError(ctypes.get_last_error())
            # A group of its own does not hear Ctrl-C. It is suspended so that it starts nothing outside the job.
            flags = subprocess.CREATE_NEW_PROCESS_GROUP | _CREATE_SUSPENDED
            self.process: subprocess.Popen[bytes] = subprocess.Popen(command, creationflags=flags, **keywords)
            handle = ctypes.c_void_p(kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, self.process.pid))
            joined = kernel.AssignProcessToJobObject(self._job, handle)
            error = ctypes.get_last_error()
            kernel.CloseHandle(handle)
            if not joined:
                self.process.kill()
                raise ctypes.WinError(error)
            psutil.Process(self.process.pid).resume()

        def terminate(self) -> None:
            """End them all. Windows has no gentler request that llama-server would hear."""
            self._kernel.TerminateJobObject(self._job, 1)

        def close(self) -> None:
            """Kill what is left, and wait for the first process."""
            self.terminate()
            self._kernel.CloseHandle(self._job)
            self._job = ctypes.c_void_p()
            self.process.wait()

else:
    # It goes to the background, and reads the group's number. If its input then ends with no second line, rigfit has
    # died. PR_SET_PDEATHSIG would reach only the first process, and only on Linux.
    _WATCHDOG = 'exec 3<&0; (read -r group && { read -r _ || kill -s KILL -- "-$group"; }) <&3 &'

    class ProcessTree:
        """The processes share a process group, which a watchdog kills if rigfit dies."""

        def __init__(self, command: Sequence[str], **keywords: Any) -> None:
            watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG],
                bufsize=0,
                env={},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert watchdog.stdin is not None
            self._lifeline = watchdog.stdin
            watchdog.wait()
            try:
                self.process: subprocess.Popen[bytes] = subprocess.Popen(command, start_new_session=True, **keywords)
            except BaseException:
                self._lifeline.close()
                raise
            self._lifeline.write(f"{self.process.pid}\n".encode())

        def terminate(self) -> None:
            """Ask them all to end."""
            self._signal(signal.SIGTERM)

        def close(self) -> None:
            """Kill what is left, and wait for the first process."""
            self._signal(signal.SIGKILL)
            self.process.wait()
            with contextlib.suppress(OSError, ValueError), self._lifeline:
                self._lifeline.write(b"\n")

        def _signal(self, number: int) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)
