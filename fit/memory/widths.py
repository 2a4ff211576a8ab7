"""How many numbers a token has in each kind of step of a model's graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from gguf_tools.model import Model, Role, Tensor


@dataclass(frozen=True)
class Widths:
    """How many numbers a token has in each kind of step."""

    feed_forward: Mapping[str, int]  # by matrix: on a device that multiplies by it
    recurrent: int
    mixing_bytes: int  # the largest attention or recurrent matrix


@lru_cache(maxsize=32)
def widths(model: Model) -> Widths:
    feed_forward, recurrent, mixing = {}, 0, 0
    for tensor in filter(is_block_matrix, model.tensors):
        used = model.experts_used if tensor.role is Role.EXPERT else 1
        if tensor.role in (Role.EXPERT, Role.FEED_FORWARD, Role.SHARED_EXPERT):
            down = "_down" in tensor.name
            inner = tensor.shape[0] if down else tensor.shape[1] // (2 if "gate_up" in tensor.name else 1)
            # Gate, up and their product are held together. Each expert then gives a whole row back.
            results = tensor.shape[1] if down and tensor.role is Role.EXPERT else 0
            feed_forward[tensor.name] = used * (3 * inner + results)
        elif tensor.role is Role.ROUTER:
            feed_forward[tensor.name] = 4 * model.expert_count
        else:
            mixing = max(mixing, tensor.size)
            if tensor.layer is not None and tensor.layer < len(model.layers) and model.layers[tensor.layer].state_bytes:
                recurrent = max(recurrent, *tensor.shape[:2])
    return Widths(feed_forward, recurrent, mixing)


@lru_cache(maxsize=32)
def feed_forward_kinds(model: Model) -> Mapping[str, int]:
    """Return a number for each feed-forward matrix, by name.

    Those of one type and shape have the same, but for the last block's, which may get fewer tokens.
    """
    numbers: dict[object, int] = {}
    kinds = {}
    for name in widths(model).feed_forward:
        matrix = model.by_name[name]
        kinds[name] = numbers.setdefault((matrix.type, matrix.shape, matrix.layer == last_block(model)), len(numbers))
    return kinds


@lru_cache(maxsize=32)
def last_block(model: Model) -> int:
    """Return the index of the last block before any NextN blocks."""
    return len([layer for layer in model.layers if not layer.nextn]) - 1


def is_block_matrix(tensor: Tensor) -> bool:
    return tensor.layer is not None and len(tensor.shape) > 1 and tensor.name.endswith(".weight")
