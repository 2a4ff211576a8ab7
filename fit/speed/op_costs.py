"""The time that each tensor, block and change of device adds to a token."""

import math
from collections.abc import Sequence

from fit.hardware.rig import HOST, Calibration
from fit.job import Job
from fit.launch import Settings
from fit.llamacpp.limits import NO_MATMUL_TYPES
from fit.llamacpp.offload import prompt_device
from fit.speed.constants import Constants, fitted
from fit.speed.graph import graph_of, kind_of
from fit.speed.processors import F32_BYTES, MICROSECOND, Processor, card_processor, host_processor
from fit.speed.time import Time
from fit.units import GB
from gguf_tools.model import Layer, Model, Role, Tensor

# A quantized cache is smaller, but is converted to F16 or read once per query head (ggml-cuda/fattn.cu).
CELL_BYTES = 2
SCORE_PASSES = 4  # without flash attention the scores are written, read and written by softmax, and read again
RPC_ROUND_TRIPS = 1.5  # per end of a split: inputs are set, the graph is run, the result is fetched (ggml-rpc.cpp)
COHERENT_LINK_GBS = 100  # NVLink-C2C and the like read pageable memory directly; no PCIe slot is this fast
_UNPINNED_MODES = ("auto", "mmap", "mmap+mlock")


class OpCosts:
    """The time of single items. A placement's time is the sum of its items' times, in a prediction and in the search.

    `devices` are the cards in the order of `--device`. `prompt` is the length of the prompt, which decides how full
    the ubatches are; without it they are full.
    """

    def __init__(
        self,
        job: Job,
        settings: Settings,
        devices: Sequence[str],
        depth: int,
        prompt: int | None = None,
        constants: Constants | None = None,
    ) -> None:
        rig = job.rig
        self.job = job
        self._model = job.model
        self._settings = settings
        self._depth = depth
        self._constants = constants or fitted()
        self._gpus = {gpu.name: gpu for gpu in rig.gpus}
        self._calibration = rig.calibration or Calibration()
        self._processors = {HOST: host_processor(rig.host, settings, self._constants)}
        self._known: dict[tuple[object, ...], Time] = {}
        ubatch = max(1, settings.ubatch_tokens)
        self.tokens = prompt / math.ceil(prompt / ubatch) if prompt else ubatch  # in the average ubatch
        # Repacked weights are not in a host buffer, so they are never uploaded (ggml-backend.cpp).
        repacked = settings.repack and not settings.pinned
        self.prompt_device = HOST if repacked else prompt_device(rig, devices, settings, self.tokens)

    def tensor(self, tensor: Tensor, device: str) -> Time:
        """Return what multiplying by a tensor costs, if it is kept on this device."""
        if tensor.layer is not None and tensor.layer not in graph_of(self._model).blocks:
            return Time()
        key = (device, *kind_of(tensor))
        if key not in self._known:
            self._known[key] = self._price_tensor(tensor, device)
        return self._known[key]

    def layer(self, index: int, device: str) -> Time:
        """Return what a block costs besides its weights: small kernels, attention and recurrent state."""
        block = graph_of(self._model).blocks.get(index)
        if block is None:
            return Time()
        layer = self._model.layers[index]
        key = (device, block.kernels, layer)
        if key not in self._known:
            self._known[key] = self._price_layer(layer, block.kernels, device)
        return self._known[key]

    def hop(self, source: str, target: str) -> Time:
        """Return what one graph split costs, with the copy of the activations."""
        key = (source, target)
        if key not in self._known:
            decode = self._split(source, target, 1)
            prefill = self._split(self._for_prompts(source), self._for_prompts(target), self.tokens) / self.tokens
            self._known[key] = Time(decode * self._calibration.gpu_decode, prefill * self._calibration.gpu_prefill)
        return self._known[key]

    def read_share(self, tensor: Tensor, tokens: float) -> float:
        """Return the part of a tensor that this many tokens read between them."""
        if tensor.role is not Role.EXPERT:
            return 1.0
        # Some experts are far more popular than others, so even a large ubatch leaves many unused.
        used = self._model.used_share
        evenness = self._constants.shared.routing_evenness * _breadth(self._model)
        return 1 - (1 - used) * math.pow(1 + (tokens - 1) * used / evenness, -evenness)

    def upload(self, size: float, device: str) -> float:
        """Return the time to copy weights from RAM to a card."""
        link_gbs, shared = self._gpus[device].link_gbs, self._constants.shared
        seconds = size / (link_gbs * GB * shared.link_bandwidth)
        pinned = self._settings.pinned and self._settings.load_mode not in _UNPINNED_MODES
        if not pinned and link_gbs < COHERENT_LINK_GBS:
            seconds = max(seconds, size / (shared.pageable_gbs * GB))
        return max(seconds, size / self._processors[HOST].read_bytes)

    def upload_for_prompt(self, tensor: Tensor) -> float:
        """Return the part of a host tensor's prefill time that is its upload, which every ubatch repeats."""
        if self.prompt_device == HOST or tensor.role in (Role.EMBEDDING, Role.OUTPUT):
            return 0.0
        seconds = self.upload(tensor.size * self.read_share(tensor, self.tokens), self.prompt_device)
        split = self._constants.shared.host_split_us * MICROSECOND  # each offloaded weight starts one
        return (seconds + split) / self.tokens * self._calibration.gpu_prefill

    def from_disk(self, tensor: Tensor) -> Time:
        """Return what a host tensor adds if none of it stays in RAM. Of a lookup table, only single rows are read."""
        if tensor.role is Role.EMBEDDING:
            return Time()
        seconds = tensor.size / (self.job.rig.host.disk_gbs * GB)
        return Time(seconds * self.read_share(tensor, 1), seconds * self.read_share(tensor, self.tokens) / self.tokens)

    def _price_tensor(self, tensor: Tensor, device: str) -> Time:
        if tensor.role is Role.EMBEDDING:
            return Time()
        if tensor.type.name in NO_MATMUL_TYPES and len(tensor.shape) > 1 and self.job.rig.gpus:
            return self._price_on_cpu(tensor, device)
        used = self.read_share(tensor, 1)
        decode = self._processor(device).one_token(tensor) * used
        if tensor.role is Role.OUTPUT:  # only a prompt's last token needs logits
            return self._calibrated(decode, device, decode / self.tokens, device)
        touched, worker = self.read_share(tensor, self.tokens), self._for_prompts(device)
        prefill = self._processor(worker).batch(tensor, self.tokens * used / touched) * touched / self.tokens
        time = self._calibrated(decode, device, prefill, worker)
        return Time(time.decode, time.prefill + (self.upload_for_prompt(tensor) if device == HOST else 0.0))

    def _price_on_cpu(self, tensor: Tensor, device: str) -> Time:
        """Return the time of a type that no card multiplies. Kept on a card, it is copied back for every use."""
        cpu = self._processors[HOST]
        used = self.read_share(tensor, 1)
        touched = self.read_share(tensor, self.tokens)
        decode = cpu.one_token(tensor) * used + 2 * self._split(device, HOST, 1)
        per_ubatch = cpu.batch(tensor, self.tokens * used / touched) * touched
        per_ubatch += 2 * self._split(self._for_prompts(device), HOST, self.tokens)
        if device != HOST:
            copy = self.upload(tensor.size, device)
            decode += copy
            per_ubatch += copy
        return self._calibrated(decode, HOST, per_ubatch / self.tokens, HOST)

    def _price_layer(self, layer: Layer, kernels: int, device: str) -> Time:
        keeper = device if self._settings.offload_cache else HOST
        decode = kernels * self._processor(device).kernel_s + self._attend_once(layer, self._processor(keeper))
        if keeper != device:
            decode += 2 * self._split(device, keeper, 1)
        worker = self._for_prompts(keeper)
        per_ubatch = kernels * self._processor(self._for_prompts(device)).kernel_s
        if worker != keeper:
            per_ubatch += self.upload(self._cache_bytes(layer, self._depth), worker)
        prefill = per_ubatch / self.tokens + self._attend_in_batch(layer, self._processor(worker))
        return self._calibrated(decode, device, prefill, worker)

    def _attend_once(self, layer: Layer, processor: Processor) -> float:
        read = self._cache_bytes(layer, self._depth) + 2 * layer.state_bytes  # the state is written back too
        cells = _visible(layer, self._depth)
        return processor.attend_once(read + self._score_bytes(layer, cells), _attention_flops(layer, cells))

    def _attend_in_batch(self, layer: Layer, processor: Processor) -> float:
        cells = _visible(layer, self._depth + self.tokens / 2)
        flops = _attention_flops(layer, cells) + 2 * layer.state_bytes  # eight operations on each F32 of state
        return flops / processor.attention_flops + self._score_bytes(layer, cells) / processor.read_bytes

    def _cache_bytes(self, layer: Layer, depth: float) -> float:
        width = layer.key_size + (0 if layer.mla else layer.value_size)
        return _visible(layer, depth) * layer.kv_heads * width * CELL_BYTES

    def _score_bytes(self, layer: Layer, cells: float) -> float:
        return cells * layer.heads * F32_BYTES * SCORE_PASSES if self._settings.flash_attention is False else 0.0

    def _split(self, source: str, target: str, tokens: float) -> float:
        if source == target:
            return 0.0
        shared = self._constants.shared
        seconds = (shared.host_split_us if HOST in (source, target) else shared.card_split_us) * MICROSECOND
        for gpu in (self._gpus[name] for name in (source, target) if name != HOST):
            # Within a machine most splits surround experts, which take one row in and give one row each back.
            rows = 1 if gpu.remote else (1 + max(1, self._model.experts_used)) / 2
            size = tokens * rows * self._model.embedding_length * F32_BYTES
            seconds += size / (gpu.link_gbs * GB * shared.link_bandwidth)
            seconds += RPC_ROUND_TRIPS * gpu.remote.latency_s if gpu.remote else 0.0
        return seconds

    def _for_prompts(self, device: str) -> str:
        return self.prompt_device if device == HOST else device

    def _processor(self, device: str) -> Processor:
        if device not in self._processors:
            self._processors[device] = card_processor(self._gpus[device].card, self._constants)
        return self._processors[device]

    def _calibrated(self, decode: float, decoder: str, prefill: float, prefiller: str) -> Time:
        factors = self._calibration
        return Time(
            decode * (factors.cpu_decode if decoder == HOST else factors.gpu_decode),
            prefill * (factors.cpu_prefill if prefiller == HOST else factors.gpu_prefill),
        )


def _breadth(model: Model) -> float:
    """A router that picks few of many experts stays among the popular ones. 1 is for eight picks, or a quarter."""
    return min(1.0, max(0.5, model.experts_used / 8, model.used_share * 4))


def _visible(layer: Layer, depth: float) -> float:
    """Return how many cells a token attends to."""
    if not layer.kv_heads:
        return 0.0
    return min(depth, layer.window) if layer.window else depth


def _attention_flops(layer: Layer, cells: float) -> float:
    return 2 * cells * layer.heads * (layer.key_size + layer.value_size)
