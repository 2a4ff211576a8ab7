"""The memory of AMD's GPUs as Linux's driver reports it. For an integrated GPU, VRAM is what firmware set aside."""

from dataclasses import dataclass

from runtime.rigs.detect import host


@dataclass(frozen=True)
class AmdMemory:
    vram_bytes: int
    vram_free_bytes: int
    gtt_bytes: int  # the system's RAM that the GPU may use as well


def read_amd_memory() -> tuple[AmdMemory, ...]:
    """Return nothing on another system, or without such a GPU."""
    found = []
    for path in sorted((host.ROOT / "sys/bus/pci/drivers/amdgpu").glob("*/mem_info_vram_total")):
        figures = [host.read(path.parent / f"mem_info_{name}") for name in ("vram_total", "vram_used", "gtt_total")]
        if all(figure.isdecimal() for figure in figures):
            total, used, gtt = map(int, figures)
            found.append(AmdMemory(total, max(0, total - used), gtt))
    return tuple(found)
