"""The roles of the devices in a layout, from what each of them holds."""

from collections.abc import Mapping

from fit.hardware.rig import HOST
from fit.job import Job
from fit.llamacpp.draft import drafter_of
from fit.llamacpp.offload import offload_min_batch, prompt_device
from fit.memory.roles import DeviceRoles, Holdings, assign_roles, uploaded_weights
from fit.search.costs import FfnCounts, Layers
from fit.search.layout import Options
from fit.search.movable import MovableTensors
from gguf_tools.model import Layer


class RoleFinder:
    def __init__(self, job: Job, options: Options, movable: MovableTensors) -> None:
        settings = options.settings
        self._model = job.model
        self._options = options
        self._movable = movable
        self._prefill_gpu = job.rig.prefill_gpu(options.order)
        self._prompts_on = prompt_device(job.rig, options.order, settings, settings.ubatch_tokens)
        # A drafter reads every token's result, and many outputs are a batch like any other.
        self._last_is_small = drafter_of(settings) is None and job.outputs(settings) < offload_min_batch(settings)
        self._contents: dict[range, tuple[frozenset[Layer], int]] = {}
        self._uploads: dict[tuple[int, tuple[str, ...], bool], int] = {}
        self._roles: dict[tuple[object, ...], dict[str, DeviceRoles]] = {}

    def of_all(self, layers: Layers, ffn: FfnCounts) -> Mapping[str, DeviceRoles]:
        """Return the roles of the host and of every card, whether it holds anything or not."""
        return self._assigned(layers, ffn, self._options.order)

    def of_those_in_use(self, layers: Layers, ffn: FfnCounts) -> Mapping[str, DeviceRoles]:
        """Return the roles of the host and of the cards that a launch would name."""
        in_use = set(layers).union(*(placement.devices for placement in ffn))
        if HOST in in_use and self._prefill_gpu:
            in_use.add(self._prefill_gpu)
        return self._assigned(layers, ffn, tuple(name for name in self._options.order if name in in_use))

    def _assigned(self, layers: Layers, ffn: FfnCounts, cards: tuple[str, ...]) -> Mapping[str, DeviceRoles]:
        holders = list(layers)
        first, last = holders[0], holders[-1]
        feed_forward = dict.fromkeys((HOST, *self._options.order), 0)
        blocks = {}
        for device, held in layers.items():
            blocks[device], feed_forward[device] = self._content(held)
        uploaded = 0
        for number, devices in {(placement.shape, placement.devices) for placement in ffn}:
            shape = self._movable.shapes[number]
            if shape.is_last and self._last_is_small:
                continue
            for width, device in zip(shape.widths, devices, strict=True):
                feed_forward[device] = max(width, feed_forward[device])
            if HOST in devices:
                uploaded = max(uploaded, self._uploaded(number, devices, first in (HOST, self._prompts_on)))

        key = (cards, uploaded, *blocks.items(), *feed_forward.values())
        if key not in self._roles:
            holdings = Holdings(blocks, feed_forward, first, last, uploaded)
            pipelined = self._options.pipelined and len(layers) > 1
            self._roles[key] = assign_roles(holdings, cards, self._prompts_on, pipelined=pipelined)
        return self._roles[key]

    def _content(self, layers: range) -> tuple[frozenset[Layer], int]:
        """Return the kinds of block among some layers, and the widest step of the tensors that stay with them."""
        if layers not in self._contents:
            kinds = frozenset(self._model.layers[layers.start : layers.stop])
            self._contents[layers] = kinds, max(self._movable.fixed_widths[layers.start : layers.stop])
        return self._contents[layers]

    def _uploaded(self, shape: int, devices: tuple[str, ...], runs_first_block: bool) -> int:
        key = (shape, devices, runs_first_block)
        if key not in self._uploads:
            matrices = zip(self._movable.shapes[shape].matrices, devices, strict=True)
            weights = [max(matrix, key=lambda tensor: tensor.size) for matrix, device in matrices if device == HOST]
            self._uploads[key] = uploaded_weights(self._model, weights, runs_first_block=runs_first_block)
        return self._uploads[key]
