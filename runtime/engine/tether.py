"""Ties a program's life to rigfit's, so that it ends even if rigfit is killed with no chance to clean up."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    # winnt.h
    _EXTENDED_LIMIT_INFORMATION = 9
    _KILL_ON_JOB_CLOSE = 0x2000
    _SET_QUOTA_AND_TERMINATE = 0x0101

    class _Limits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on a 64-bit system. Only the flags are set."""

        _fields_ = (("times", ctypes.c_int64 * 2), ("flags", wintypes.DWORD), ("rest", ctypes.c_byte * 124))

    @contextlib.contextmanager
    def tethered(pid: int) -> Iterator[None]:
        """Kill the process and its children when the block or rigfit ends: Windows then closes their job."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = wintypes.HANDLE
        job = wintypes.HANDLE(kernel.CreateJobObjectW(None, None))
        limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
        kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits))
        process = wintypes.HANDLE(kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        kernel.AssignProcessToJobObject(job, process)
        kernel.CloseHandle(process)
        try:
            yield
        finally:
            kernel.CloseHandle(job)

else:
    _KILL_GROUP_AT_END_OF_INPUT = 'read -r line; kill -s KILL -- "-$0"'

    @contextlib.contextmanager
    def tethered(pid: int) -> Iterator[None]:
        """Kill the process and its children when the block or rigfit ends. It must lead a session of its own.

        A shell waits on a pipe that only rigfit holds open.
        """
        command = ["/bin/sh", "-c", _KILL_GROUP_AT_END_OF_INPUT, str(pid)]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
            yield
