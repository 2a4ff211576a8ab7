"""The engine's state for the one sequence that a Llama uses."""

import ctypes

import llama_cpp
import numpy as np

from runtime.python_engine.prompt_cache.store import Bytes

_ID = 0
WHOLE = llama_cpp.LLAMA_STATE_SEQ_FLAGS_NONE
UNREWINDABLE = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # recurrent state and sliding windows


class EngineSequence:
    def __init__(self, model: llama_cpp.llama_model_p, context: llama_cpp.llama_context_p) -> None:
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        self._window = 0 if recurrent else llama_cpp.llama_model_n_swa(model)

    @property
    def length(self) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, _ID)) + 1

    def rewinds_to(self, *, once_saved: bool = False) -> int:
        """Return the fewest tokens that it can be cut back to, and still be right.

        The engine would cut a sliding window back further without complaint, and then attend to too little. The rule
        is that of tools/server/server-slot-sched.cpp, get_reuse. Recurrent state has only its last position.
        """
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, _ID)
        if not self._window:
            return oldest + 1
        if once_saved:  # a saved state has only the current window
            oldest = max(oldest, self.length - self._window)
        return min(oldest + self._window - 1, self.length) if oldest > 0 else 0

    def cut_to(self, length: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, _ID, length, -1))

    def size(self, part: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, _ID, part))

    def read(self, part: int) -> Bytes:
        state = np.empty(self.size(part), np.uint8)
        if (
            llama_cpp.llama_state_seq_get_data_ext(self._context, _address(state), state.nbytes, _ID, part)
            != state.nbytes
        ):
            raise RuntimeError("llama.cpp could not copy the conversation's state")
        return state

    def write(self, state: Bytes, part: int) -> bool:
        return bool(llama_cpp.llama_state_seq_set_data_ext(self._context, _address(state), state.nbytes, _ID, part))


def _address(state: Bytes) -> object:
    return ctypes.cast(state.ctypes.data, ctypes.POINTER(ctypes.c_uint8))
