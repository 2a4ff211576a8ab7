"""One conversation as a file of arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from runtime.python_engine.prompt_cache.store import Bytes, Checkpoint, Conversation


def write_conversation(path: Path, conversation: Conversation, state: Bytes) -> None:
    checkpoints: dict[str, Any] = {f"checkpoint_{point.length}": point.state for point in conversation.checkpoints}
    with path.open("wb") as file:
        np.savez(
            file,
            tokens=conversation.tokens,
            settled=conversation.settled,
            rewinds_to=conversation.rewinds_to,
            checkpoint_lengths=[point.length for point in conversation.checkpoints],
            state=state,
            **checkpoints,
        )


def read_conversation(path: Path) -> tuple[Conversation, Bytes]:
    with np.load(path, allow_pickle=False) as arrays:
        lengths = arrays["checkpoint_lengths"].tolist()
        checkpoints = tuple(Checkpoint(length, arrays[f"checkpoint_{length}"]) for length in lengths)
        conversation = Conversation(arrays["tokens"], int(arrays["settled"]), int(arrays["rewinds_to"]), checkpoints)
        return conversation, arrays["state"]
