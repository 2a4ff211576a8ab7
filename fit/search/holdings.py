"""The roles of the devices in a layout, from what each of them holds."""

from collections.abc import Iterable, Mapping

from fit.hardware.rig import HOST
from fit.job import Job
from fit.llamacpp.draft import drafter_of
from fit.llamacpp.offload import offload_min_batch, prompt_device
from fit.memory.roles import DeviceRoles, Holdings, assign_roles, uploaded_weights
from fit.search.costs import FfnCounts, Layers
from fit.search.layout import Options
from fit.search.movable import FfnPlacement, MovableTensors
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

    def least(self, layers: Layers, *, uploads: bool) -> Mapping[str, DeviceRoles]:
        """Return the roles before any matrix is placed. With `uploads`, one small matrix is taken to stay in RAM."""
        in_ram = []
        shapes = [(n, shape) for n, shape in enumerate(self._movable.shapes) if not shape.is_last]
        if uploads and shapes:
            number, shape = max(shapes, key=lambda pair: pair[1].count_in(self._movable.all_layers))
            others = (self._prompts_on,) * (len(shape.sizes) - 1)
            in_ram = [FfnPlacement(number, HOST, (HOST, *others))]
        return self._assigned(layers, self._options.order, {}, in_ram)

    def exact(self, layers: Layers, ffn: FfnCounts) -> Mapping[str, DeviceRoles]:
        """Return the roles of the host and of the cards that are in use."""
        feed_forward: dict[str, int] = {}
        for number, _, devices in ffn:
            shape = self._movable.shapes[number]
            for width, device in zip(shape.widths, devices, strict=True):
                counted = 0 if shape.is_last and self._last_is_small else width
                feed_forward[device] = max(counted, feed_forward.get(device, 0))
        in_use = {*layers, *feed_forward}
        if HOST in in_use and self._prefill_gpu:
            in_use.add(self._prefill_gpu)
        cards = tuple(name for name in self._options.order if name in in_use)
        return self._assigned(layers, cards, feed_forward, (one for one in ffn if HOST in one.devices))

    def _assigned(
        self, layers: Layers, cards: tuple[str, ...], feed_forward: dict[str, int], in_ram: Iterable[FfnPlacement]
    ) -> Mapping[str, DeviceRoles]:
        blocks = {}
        for device, held in layers.items():
            blocks[device], width = self._content(held)
            feed_forward[device] = max(width, feed_forward.get(device, 0))
        first, last = next(iter(layers)), next(reversed(list(layers)))
        runs_first_block = first in (HOST, self._prompts_on)
        uploaded = max((self._uploaded(placement, runs_first_block) for placement in in_ram), default=0)
        key = (cards, uploaded, *blocks.items(), *sorted(feed_forward.items()))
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

    def _uploaded(self, placement: FfnPlacement, runs_first_block: bool) -> int:
        shape = self._movable.shapes[placement.shape]
        if shape.is_last and self._last_is_small:
            return 0
        key = (placement.shape, placement.devices, runs_first_block)
        if key not in self._uploads:
            matrices = zip(shape.matrices, placement.devices, strict=True)
            weights = [max(matrix, key=lambda tensor: tensor.size) for matrix, device in matrices if device == HOST]
            self._uploads[key] = uploaded_weights(self._model, weights, runs_first_block=runs_first_block)
        return self._uploads[key]
