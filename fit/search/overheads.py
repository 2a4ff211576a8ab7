"""What the search keeps clear on each device for all but weights and caches.

A layout is built in far less time than the estimator takes. So the search starts from a hopeful share of the
formula's bound, and takes the estimator's figure in its place once that has judged a device in the same roles.
"""

from collections.abc import Sequence

from fit.hardware.rig import HOST
from fit.job import Job
from fit.launch import Settings
from fit.memory.breakdown import Breakdown, DeviceMemory
from fit.memory.budget import SHARED_WITH_GPU, device_need
from fit.memory.estimate import compute_bound
from fit.memory.lazy_tables import lazy_bytes
from fit.memory.roles import DeviceRoles
from fit.search.layout import Layout
from fit.units import MIB

# Guesses must be too low rather than too high, or a layout that fits would never be judged.
_SHARE_BEFORE_JUDGING = 0.5
_SHARE_OF_JUDGED = 0.9

Shares = dict[str, float]  # by device: the estimator's compute buffer over the bound


class Overheads:
    """For one set of settings. All of a search's settings have the same `shares`."""

    def __init__(self, job: Job, settings: Settings, shares: Shares) -> None:
        self._job = job
        self._settings = settings
        self._shares = shares
        self._pinned = max(0, job.model.size - lazy_bytes(job) - sum(gpu.free_bytes for gpu in job.rig.gpus))
        self._formulas: dict[tuple[str, DeviceRoles], tuple[int, int]] = {}
        self._judged: dict[tuple[str, DeviceRoles], int] = {}
        self._floors: dict[tuple[str, DeviceRoles], int] = {}
        self._misses: dict[tuple[str, DeviceRoles], int] = {}
        self._rest: dict[tuple[str, bool], int] = {}  # drafter, projector and the like, which follow the output

    def need(self, device: str, roles: DeviceRoles) -> int:
        """Return the bytes that a device in these roles needs besides weights and caches."""
        judged = self._judged.get((device, roles))
        if judged is not None:
            return judged
        compute, allowance = self._formula(device, roles)
        seen = self._shares.get(device) if roles.blocks else None  # a store's buffer varies with what it holds
        share = _SHARE_BEFORE_JUDGING if seen is None else _SHARE_OF_JUDGED * seen
        guess = roles.uploaded_weights // 2 + int(share * (compute - roles.uploaded_weights // 2))
        return guess + allowance + self._rest.get((device, roles.outputs), 0)

    def learn(self, layout: Layout, uses: Sequence[DeviceMemory]) -> None:
        """Make the search's sums agree with the estimator's for this layout."""
        for use in uses:
            if use.name not in layout.roles:  # it holds only a drafter or a projector
                continue
            roles = layout.roles[use.name]
            key = (use.name, roles)
            whole = use.needed_bytes + use.paged_bytes - use.extra(SHARED_WITH_GPU)
            overhead = whole - layout.held[use.name]
            if use.shortfall_bytes and layout.room[use.name] >= 0:
                # Room that was once lacking is never offered again, and each miss takes more: so they end in a fit.
                misses = self._misses.get(key, 0)
                self._floors[key] = overhead + misses**2 * max(MIB // 4, use.shortfall_bytes // 4)
                self._misses[key] = misses + 1
            self._judged[key] = max(overhead, self._floors.get(key, overhead))
            compute, allowance = self._formula(use.name, roles)
            self._rest[use.name, roles.outputs] = overhead - use.compute_bytes - allowance
            if roles.blocks:
                share = use.compute_bytes / compute
                self._shares[use.name] = min(share, self._shares.get(use.name, share))

    def forget(self) -> None:
        """Drop the estimator's figures, once a count of the engine's has corrected it."""
        self._judged.clear()
        self._floors.clear()
        self._misses.clear()
        self._rest.clear()

    def _formula(self, device: str, roles: DeviceRoles) -> tuple[int, int]:
        """Return the bound on the compute buffer, and the allowance."""
        key = (device, roles)
        if key not in self._formulas:
            job, settings = self._job, self._settings
            compute = compute_bound(job, job.model, settings, device, roles)
            allowance = device_need(job, settings, device, roles, Breakdown(), self._pinned, fusion=0).allowance_bytes
            saved_conversations = max(0, settings.prompt_cache) if device == HOST else 0
            self._formulas[key] = compute, allowance + saved_conversations
        return self._formulas[key]
