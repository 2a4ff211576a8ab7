"""What each device does in the graph, which decides what it needs besides its weights and cache."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from fit.hardware.rig import HOST
from fit.launch import Launch
from fit.llamacpp.limits import OFFLOAD_MIN_BATCH
from fit.llamacpp.tensor_split import as_one_device, is_tensor_split
from fit.memory.weights import loaded_tensors
from fit.memory.widths import is_block_matrix, widths
from gguf_tools.model import Layer, Model, Role, Tensor


@dataclass(frozen=True)
class DeviceRoles:
    """What a device does in the graph."""

    blocks: frozenset[Layer] = frozenset()  # the kinds of block whose attention or recurrence it runs
    feed_forward: int = 0  # the most numbers that a token has in one of its feed-forward steps
    embeds: bool = False  # it runs the first block
    outputs: bool = False
    staged_weights: int = 0  # copies of weights in RAM that it holds at once, to compute prompts with them
    stages_blocks: bool = False  # it also computes prompts for blocks whose cache is in RAM
    pipelined: bool = False


def staged_weights(model: Model, matrices: list[Tensor], *, runs_first_block: bool) -> int:
    """Return the room needed to stage one block's feed-forward matrices, which are given in graph order.

    They take turns in one place, unless a small tensor lands behind one and so pins its hole. That happens on a
    card whose buffer has no small holes because it does not run the first block, without a gate, and now and then
    between recurrent blocks.
    """
    sizes = [tensor.size for tensor in matrices]
    if widths(model).recurrent:
        return 2 * max(sizes)
    gates = (re.sub("ffn_(gate_up|gate|up|down)", name, matrices[0].name) for name in ("ffn_gate", "ffn_gate_up"))
    take_turns = any(gate in model.by_name for gate in gates) and sizes[0] >= max(sizes[:-1], default=0)
    return max(sizes) if runs_first_block and take_turns else sum(sorted(sizes)[-2:])


def step_of(tensor: Tensor) -> int:
    """Return a feed-forward tensor's turn in the graph."""
    return next((turn for turn, word in enumerate(("_gate", "_up")) if word in tensor.name), 2)


def roles_by_device(model: Model, launch: Launch, first: str | None, *, mtp: bool = False) -> dict[str, DeviceRoles]:
    """`first` is the card that computes prompts for weights in RAM."""
    placement, settings = launch.placement, launch.settings
    if is_tensor_split(launch):  # every card runs the whole graph
        pooled = roles_by_device(model, as_one_device(launch), None, mtp=mtp)
        return dict.fromkeys(placement.devices, pooled[placement.devices[0]]) | {HOST: pooled[HOST]}
    offloads = settings.op_offload and settings.ubatch_tokens >= OFFLOAD_MIN_BATCH
    worker = {name: name for name in placement.devices} | {HOST: first if first and offloads else HOST}
    blocks: dict[str, set[Layer]] = defaultdict(set)
    for layer, slot in zip(model.layers, placement.layer_devices, strict=False):
        blocks[worker[slot]].add(layer)
        if not settings.offload_cache:  # attention then runs where the scheduler sees fit
            blocks[worker[HOST]].add(layer)
            blocks[HOST].add(layer)
    feed_forward: dict[str, int] = defaultdict(int)
    in_ram: dict[tuple[int | None, Role], list[Tensor]] = defaultdict(list)
    for tensor in filter(is_block_matrix, (tensor for tensor, _ in loaded_tensors(model, mtp=mtp))):
        device = placement.device_of(tensor)
        feed_forward[worker[device]] = max(feed_forward[worker[device]], widths(model).feed_forward.get(tensor.name, 0))
        with_its_block = placement.home(tensor) == HOST and tensor.name not in widths(model).feed_forward
        if device == HOST and not with_its_block:
            in_ram[tensor.layer, tensor.role].append(tensor)

    embedder, last = worker[placement.layer_devices[0]], placement.layer_devices[-1]
    roles = {
        name: DeviceRoles(
            frozenset(blocks[name]),
            feed_forward[name],
            embeds=name in (embedder, HOST),
            outputs=name in (last, worker[last]),
            stages_blocks=name != HOST
            and (not settings.offload_cache or (name == worker[HOST] and HOST in placement.layer_devices)),
            pipelined=launch.pipelined,
        )
        for name in worker
    }
    if (prefill_gpu := worker[HOST]) != HOST and in_ram:
        chains = (sorted(matrices, key=step_of) for matrices in in_ram.values())
        staged = max(staged_weights(model, chain, runs_first_block=prefill_gpu == embedder) for chain in chains)
        roles[prefill_gpu] = replace(roles[prefill_gpu], staged_weights=staged)
    return roles
