"""The one memory model: from the engine's count, estimated or real, to what each device must have free."""

from collections import Counter
from dataclasses import replace

from fit.hardware.numa import reach
from fit.hardware.rig import HOST, Gpu
from fit.job import Job
from fit.launch import Launch, Settings
from fit.llamacpp.draft import drafts_mtp
from fit.llamacpp.tensor_split import is_tensor_split
from fit.memory.allowance import own_allowance
from fit.memory.breakdown import Breakdown, Counts, DeviceMemory, ExtraMemory
from fit.memory.drafting import hidden_state_bytes
from fit.memory.estimate import is_familiar
from fit.memory.host import host_allowance, host_costs
from fit.memory.roles import DeviceRoles, roles_by_device
from fit.memory.tensor_split import all_reduce_bytes
from fit.memory.weights import gpu_bytes
from fit.units import F32
from gguf_tools.model import Tensor

_UNSURE_SHARE = 0.05  # of a device, on top of as much cache and compute again as was estimated
_UNSURE_SCORES = 4  # sparse attention scores every cell for every token: deepseek41 was counted at four such matrices
_MAPPED_MODES = ("auto", "mmap")


def device_memory(job: Job, launch: Launch, counts: Counts) -> tuple[DeviceMemory, ...]:
    """Return the launch's GPUs, then any that hold only a draft model or projector, then the host."""
    names = dict.fromkeys([*launch.placement.devices, *counts.draft, *counts.projector])
    adapters = _adapter_bytes(job, launch)
    first = job.rig.prefill_gpu(launch.placement.devices)
    roles = roles_by_device(job.model, launch, first, mtp=drafts_mtp(launch.settings))
    pinned = pinned_bytes(launch.settings, counts.main.get(HOST, Breakdown()))
    gpus = []
    for gpu in (job.rig.gpu(name) for name in names if name != HOST):
        card_roles = roles.get(gpu.name, DeviceRoles())
        allowance = gpu_allowance(job, launch.settings, gpu, card_roles, pinned, counts.fusion.get(gpu.name))
        extras = _companions(job, launch, counts, gpu.name, gpu.free_bytes, adapters)
        gpus.append(_use(gpu.name, gpu.card.name, gpu.free_bytes, counts, allowance, extras))
    return (*gpus, _host_use(job, launch, counts, gpus, adapters))


def gpu_allowance(
    job: Job, settings: Settings, gpu: Gpu, roles: DeviceRoles, pinned: int, fusion: int | None = None
) -> int:
    """Return what is kept clear on a card: the user's margin, or else the planner's own allowance."""
    if job.request.margin is not None:
        return job.request.margin
    return own_allowance(job, settings, gpu, roles, pinned, fusion)


def pinned_bytes(settings: Settings, host: Breakdown) -> int:
    """Return the RAM that the engine pins when a card is in use. Mapped weights stay in the page cache."""
    if not settings.pinned:
        return 0
    if settings.load_mode in ("auto", "mmap", "mmap+mlock"):
        return host.compute
    return host.weights + host.compute


def _use(
    name: str, description: str, free: int, counts: Counts, allowance: int, extras: list[ExtraMemory]
) -> DeviceMemory:
    count = counts.main.get(name, Breakdown())
    costs = tuple(cost for cost in extras if cost.size)
    return DeviceMemory(name, description, free, count.weights, count.cache, count.compute, allowance, costs)


def _companions(
    job: Job, launch: Launch, counts: Counts, name: str, free: int, adapters: Counter[str]
) -> list[ExtraMemory]:
    sure = counts.verified or is_familiar(job.model)
    return [
        ExtraMemory("draft", counts.draft.get(name, Breakdown()).total + hidden_state_bytes(job, launch, name)),
        ExtraMemory("projector", counts.projector.get(name, Breakdown()).total),
        ExtraMemory("lora", adapters[name]),
        ExtraMemory("all_reduce", all_reduce_bytes(job, launch) if name in launch.placement.devices else 0),
        ExtraMemory(
            "uncertainty", 0 if sure else _uncertainty(launch.settings, counts.main.get(name, Breakdown()), free)
        ),
    ]


def _uncertainty(settings: Settings, count: Breakdown, free: int) -> int:
    scores = _UNSURE_SCORES * settings.n_ctx_seq * settings.ubatch_tokens * F32 if count.cache else 0
    return int(_UNSURE_SHARE * free) + count.cache + count.compute + scores


def _host_use(
    job: Job, launch: Launch, counts: Counts, gpus: list[DeviceMemory], adapters: Counter[str]
) -> DeviceMemory:
    ram = reach(job.rig.host, launch.settings.numa).ram_bytes
    shared = sum(use.needed_bytes for use in gpus if job.rig.gpu(use.name).shares_ram)
    extras = [
        *_companions(job, launch, counts, HOST, ram, adapters),
        *host_costs(job, launch, counts),
        ExtraMemory("shared_with_gpu", shared),
    ]
    use = _use(HOST, "RAM", ram, counts, host_allowance(ram), extras)
    # Only a file mapping can be paged, and repacked weights are a private copy (ggml-cpu/repack.cpp).
    mapped = launch.settings.load_mode in _MAPPED_MODES and not (launch.settings.repack and _repacks(launch))
    if job.request.allow_disk and mapped:
        return replace(use, paged_bytes=min(use.shortfall_bytes, use.weights_bytes))
    return use


def _repacks(launch: Launch) -> bool:
    return not launch.placement.devices or not launch.settings.pinned


def _adapter_bytes(job: Job, launch: Launch) -> Counter[str]:
    """An adapter's tensors go where the weights that they change are (llama-adapter.cpp)."""
    sizes: Counter[str] = Counter()
    workspaces: dict[str, int] = {}
    for tensor in (tensor for adapter in job.adapters for tensor in adapter.tensors):
        base = job.model.by_name.get(tensor.name.rpartition(".")[0])
        device = launch.placement.device_of(base) if base else HOST
        sizes[device] += gpu_bytes(tensor)
        if base and base.layer is not None:
            # Prompts for weights in RAM are computed on the first card.
            worker = (job.rig.prefill_gpu(launch.placement.devices) or HOST) if device == HOST else device
            workspaces[worker] = max(workspaces.get(worker, 0), _adapter_workspace(job, launch, base, tensor))
    sizes.update(workspaces)
    if is_tensor_split(launch):  # an adapter's tensors are whole on every card
        on_cards = sizes.total() - sizes[HOST]
        return Counter({HOST: sizes[HOST], **dict.fromkeys(launch.placement.devices, on_cards)})
    return sizes


def _adapter_workspace(job: Job, launch: Launch, base: Tensor, tensor: Tensor) -> int:
    """The adapter's product is a second result beside the matrix's own, and its weights may be staged."""
    rows = base.shape[1] * (job.model.experts_used if len(base.shape) > 2 else 1) if len(base.shape) > 1 else 0
    return 2 * rows * launch.settings.ubatch_tokens * F32 + 2 * tensor.size
