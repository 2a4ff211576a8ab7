"""Where each layer and tensor lives."""

import struct
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from fit.hardware.rig import HOST
from gguf_tools.model import Role, Tensor

# The engine loads these with the first block, though their names have no number (llama-arch.cpp).
_WITH_FIRST_BLOCK = ("per_layer_model_proj.", "per_layer_proj_norm.", "token_embd_norm.")


def layer_of(tensor: Tensor, n_layers: int) -> int:
    if tensor.layer is None:
        return 0 if tensor.name.startswith(_WITH_FIRST_BLOCK) else n_layers - 1
    return min(tensor.layer, n_layers - 1)


def split_layers(count: int, devices: Sequence[str], shares: Sequence[float]) -> list[str]:
    """Return the devices of this many offloaded layers (llama-model.cpp, load_tensors).

    Rounding decides the layers on a boundary, so it is float32 here too.
    """
    sums = list(accumulate(map(float32, shares), lambda total, share: float32(total + share)))
    bounds = [float32(total / sums[-1]) for total in sums]
    return [devices[bisect_right(bounds, float32(layer / count))] for layer in range(count)]


def float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


@dataclass(frozen=True)
class Rule:
    """One `-ot` entry."""

    pattern: str
    device: str  # a GPU's name, or HOST


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...]  # the order of `--device`; the first computes prompts for weights in RAM
    layer_devices: tuple[str, ...]  # each block's device, then the output's: the host's run first, then in device order
    rules: tuple[Rule, ...] = ()
    moved: Mapping[str, str] = field(default_factory=dict, hash=False)  # what the rules do: tensor name to device
    given_split: tuple[float, ...] = ()  # a hand-written `-ts`: it divides the expert cache and a draft model too

    @property
    def gpu_layers(self) -> int:
        """The value of `-ngl`."""
        return sum(device != HOST for device in self.layer_devices)

    @property
    def has_weights_in_ram(self) -> bool:
        """Whether any but the embeddings are."""
        return HOST in self.layer_devices or HOST in self.moved.values()

    @property
    def tensor_split(self) -> tuple[float, ...]:
        """The value of `-ts`. Whole layer counts are exact in the engine's float32 arithmetic."""
        return self.given_split or tuple(self.layer_devices.count(device) for device in self.devices)

    def home(self, tensor: Tensor) -> str:
        """Return where the tensor goes if no rule names it."""
        if tensor.role is Role.EMBEDDING:
            return HOST
        return self.layer_devices[layer_of(tensor, len(self.layer_devices))]

    def device_of(self, tensor: Tensor) -> str:
        return self.moved.get(tensor.name) or self.home(tensor)
