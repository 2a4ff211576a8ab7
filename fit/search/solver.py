"""For one context length: search, have the engine count the winner, correct the estimate, and search again."""

from dataclasses import replace

from fit.costing import MemoryCounter, cost, count_or_estimate
from fit.experts.cache import cache_is_usable, smallest_cache
from fit.experts.ways import compare_ways
from fit.hardware.rig import HOST
from fit.job import Job
from fit.launch import Launch
from fit.memory.breakdown import Counts, NoCountError
from fit.memory.budget import device_memory
from fit.memory.compute_bound import compute_bytes
from fit.memory.host import with_prompt_cache
from fit.memory.kv_cache import cache_by_layer
from fit.memory.roles import DeviceRoles
from fit.memory.widths import widths
from fit.plan import Plan, Way
from fit.search.candidate import Candidate
from fit.search.choices import (
    SMALL_UBATCHES,
    base_settings,
    companion_bytes,
    require_valid,
    ubatch_choices,
    with_ubatch,
)
from fit.search.feedback import Correction
from fit.search.search import Search
from fit.speed.prediction import workload_seconds
from fit.speed.workload import workload_for
from fit.units import MIB, show_size
from gguf_tools.errors import InputError
from gguf_tools.model import Role

_ROUNDS = 16
_WORTH_A_COUNT = 0.002  # the share of a turn's time that a further count must promise to save
_WORTH_A_FRESH_START = 0.01
_CACHE_TOLERANCE = 0.01


class _NoFlashAttentionError(Exception):
    """The engine's graph has attention that CUDA cannot run, though the header did not show it."""


def solve(job: Job, context: int, counter: MemoryCounter | None, *, flash_attention: bool) -> Plan:
    """Return the fastest plan that fits, or else the closest. With no counter, the estimate takes its place."""
    require_valid(job, flash_attention=flash_attention)
    try:
        return _Solver(job, context, counter, flash_attention=flash_attention).solve()
    except _NoFlashAttentionError:
        return solve(job, context, counter, flash_attention=False)


class _Solver:
    def __init__(self, job: Job, context: int, counter: MemoryCounter | None, *, flash_attention: bool) -> None:
        self._job, self._counter = job, counter
        self._turn = workload_for(job.request.goal, context)
        self._search = Search(job, self._turn)
        self._settings = base_settings(job, context, flash_attention=flash_attention)
        self._plans: list[Plan] = []

    def solve(self) -> Plan:
        job = self._job
        correction = Correction(extra=companion_bytes(job, self._settings))
        found = self._search_widely(correction)
        ways: dict[Way, Candidate] = {}
        try:
            found, correction = self._refine(found, correction)
            if hopeful := self._with_more_room(found, correction):
                found, correction = min((found, correction), self._refine(*hopeful), key=lambda one: one[0].score)
            ways["cache" if self._settings.moe_cache else "cpu"] = found
            if job.request.moe_cache is None and job.engine.has_expert_cache and not found.overflow:
                ways |= self._search.with_expert_cache(found, correction)
            for cached in sorted(ways.values(), key=lambda one: one.score):
                if cached is not found and not cached.overflow and self._promises_gain(cached):
                    self._refine(cached, correction)
        except NoCountError:
            if not any(plan.fits for plan in self._plans):
                raise
        best = min(self._plans, key=self._score)
        return replace(best, expert_ways=compare_ways(best, ways))

    def _with_more_room(self, found: Candidate, correction: Correction) -> tuple[Candidate, Correction] | None:
        """The search's figure for a compute buffer is generous. That alone may have ruled out a far better layout."""
        job, settings = self._job, found.launch.settings
        if not (doubted := _cards_in_doubt(job, found.launch)):
            return None
        widest = max(widths(job.model).feed_forward.values(), default=0)
        doubt = (
            compute_bytes(job.model, settings, 1, DeviceRoles(frozenset(job.model.layers), widest, embeds=True)) // 2
        )
        extra = dict(correction.extra) | {name: min(-doubt, correction.extra.get(name, 0)) for name in doubted}
        tried = self._search.best([settings], hopeful := replace(correction, extra=extra))
        return (tried, hopeful) if not tried.overflow and self._promises_gain(tried, _WORTH_A_FRESH_START) else None

    def _refine(self, found: Candidate, correction: Correction) -> tuple[Candidate, Correction]:
        """Count and correct until a launch fits and no better one is in sight. Return the best, and what was learnt."""
        rounds: dict[Launch, tuple[Plan, Candidate, Correction]] = {}
        floors: dict[str, int] = {}
        for round_ in range(_ROUNDS):
            counts = self._count(found.launch)
            self._plans.append(plan := self._finish(found.launch, counts))
            before = correction
            correction = _corrected(self._job, found, counts, before, floors, round_)
            rounds[found.launch] = plan, found, correction
            nearby = self._search.near(found, correction)
            # Start afresh if the cache was misjudged, or if the count reversed the search's verdict.
            relearnt = replace(correction, extra={}) != replace(before, extra={})
            if relearnt or (found.overflow and plan.fits) or (nearby.overflow and not found.overflow):
                nearby = min(nearby, self._search_widely(correction), key=lambda one: one.score)
            if nearby.launch.settings.moe_cache and not self._serves(nearby):
                break
            hopeless = nearby.overflow and round_ and not self._job.request.allow_disk
            if nearby.launch in rounds or hopeless or not self._promises_gain(nearby):
                break
            found = nearby
        _, found, correction = min(rounds.values(), key=lambda entry: self._score(entry[0]))
        return found, correction

    def _serves(self, found: Candidate) -> bool:
        """Return False if the engine would refuse an expert cache that the planner itself chose."""
        launch = found.launch
        return bool(self._settings.moe_cache) or cache_is_usable(self._job.model, launch.placement, launch.settings)

    def _promises_gain(self, found: Candidate, worth: float = 0.0) -> bool:
        short, seconds = min(map(self._score, self._plans))
        return bool(short) or found.seconds < seconds * (1 - max(worth, _WORTH_A_COUNT * bool(self._counter), 1e-9))

    def _score(self, plan: Plan) -> tuple[int, float]:
        return plan.shortfall_bytes, workload_seconds(self._job, plan.launch, self._turn, plan.devices[-1].paged_bytes)

    def _search_widely(self, correction: Correction) -> Candidate:
        job, request = self._job, self._job.request
        found = self._search.best(ubatch_choices(job, self._settings, self._turn), correction)
        if found.overflow and request.ubatch is None and not request.allow_disk:
            small = [with_ubatch(self._settings, size) for size in SMALL_UBATCHES if size >= 4 * request.parallel]
            if small and not (smaller := self._search.best(small, correction, effort=0)).overflow:
                return smaller
        return found

    def _count(self, launch: Launch) -> Counts:
        model, settings = self._job.model, launch.settings
        least = smallest_cache(model, launch.placement, settings) if self._settings.moe_cache else 0
        if least and not cache_is_usable(model, launch.placement, settings):
            raise InputError(
                f"--moe-cache is too small for one token's experts. Give {show_size(least)} or more, or 0."
            )
        counts = count_or_estimate(self._job, launch, self._counter)
        if counts.refused_attention and settings.flash_attention:
            raise _NoFlashAttentionError
        return counts

    def _finish(self, launch: Launch, counts: Counts) -> Plan:
        """Give what is left of RAM to saved conversations. Their flags have no bearing on the engine's count."""
        spare = device_memory(self._job, launch, counts)[-1].spare_bytes
        return cost(
            self._job, replace(launch, settings=with_prompt_cache(self._job, launch.settings, counts, spare)), counts
        )


def _cards_in_doubt(job: Job, launch: Launch) -> list[str]:
    """Return all the cards if they might hold the whole model, and else those that were given no layer to spare RAM."""
    placement, names = launch.placement, [gpu.name for gpu in job.rig.gpus]
    needed = job.model.size - sum(tensor.size for tensor in job.model.tensors if tensor.role is Role.EMBEDDING)
    needed += sum(cache_by_layer(job.model, launch.settings))
    on_one_device = (
        len({*placement.layer_devices, *placement.moved.values()}) == 1 and HOST not in placement.layer_devices
    )
    if not on_one_device and needed < sum(gpu.free_bytes for gpu in job.rig.gpus):
        return names
    return [name for name in names if name not in placement.layer_devices and HOST in placement.layer_devices]


def _corrected(
    job: Job, found: Candidate, counts: Counts, before: Correction, floors: dict[str, int], round_: int
) -> Correction:
    """Make the search's sums agree with the count of this launch, and raise the `floors` of devices that overflowed."""
    launch, settings = found.launch, found.launch.settings
    after = before if round_ or settings.moe_cache else _with_counted_cache(job, launch, counts, before)
    assumed = dict(found.assumed)
    for device, old, new in zip(
        launch.placement.layer_devices, before.cache(job, settings), after.cache(job, settings), strict=True
    ):
        assumed[device] += new - old
    extra = dict(before.extra)
    for use in device_memory(job, launch, counts):
        missed = use.needed_bytes + use.paged_bytes - assumed.get(use.name, 0)
        if use.shortfall_bytes and not found.overflow:
            # Room that was once lacking is never offered again, and each round takes more: so they end in a fit.
            floors[use.name] = missed + round_**2 * max(MIB // 4, use.shortfall_bytes // 4)
        extra[use.name] = max(missed, floors.get(use.name, missed))
    return replace(after, extra=extra)


def _with_counted_cache(job: Job, launch: Launch, counts: Counts, correction: Correction) -> Correction:
    counted = sum(count.cache for count in counts.main.values())
    estimated = sum(cache_by_layer(job.model, launch.settings))
    if abs(counted - estimated) <= _CACHE_TOLERANCE * estimated:
        return correction
    if counted < estimated:
        return replace(correction, cache_scale=counted / estimated)
    return replace(correction, cache_per_layer=(counted - estimated) // max(1, len(job.model.layers)))
