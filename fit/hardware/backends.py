"""Which backend runs a described card, and so what the engine calls it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fit.codes import Code
from fit.findings import Finding
from fit.hardware.names import Maker, card_maker
from fit.hardware.rig import Backend, Card, Gpu, device_prefix
from gguf_tools.errors import InputError

BACKENDS = {
    "cuda": Backend.CUDA,
    "rocm": Backend.ROCM,
    "vulkan": Backend.VULKAN,
    "metal": Backend.METAL,
    "sycl": Backend.SYCL,
}
# The usual one first.
_MAKERS_BACKENDS = {
    Maker.NVIDIA: (Backend.CUDA, Backend.VULKAN),
    Maker.AMD: (Backend.ROCM, Backend.VULKAN),
    Maker.INTEL: (Backend.VULKAN, Backend.SYCL),
    Maker.APPLE: (Backend.METAL, Backend.VULKAN),
    None: tuple(BACKENDS.values()),
}


def parse_backend(text: str) -> Backend:
    spellings = BACKENDS | {"hip": Backend.ROCM, "mtl": Backend.METAL}
    if backend := spellings.get(text.strip().lower()):
        return backend
    raise InputError(f"--backend must be one of {', '.join(BACKENDS)}, not {text[:20]!r}.")


def backend_word(backend: Backend) -> str:
    """Return the backend as `--backend` takes it."""
    return "metal" if backend is Backend.METAL else backend.lower()


def usual_backend(card: Card) -> Backend:
    maker = card_maker(card)
    if maker is Maker.AMD and card.unified:  # ROCm supports few of them
        return Backend.VULKAN
    return _MAKERS_BACKENDS[maker][0]


def numbered(gpus: Iterable[Gpu]) -> tuple[Gpu, ...]:
    """Number the devices of each backend in order, as the engine does."""
    seen: Counter[str] = Counter()
    result = []
    for gpu in gpus:
        prefix = device_prefix(gpu.name)
        result.append(replace(gpu, name=f"{prefix}{seen[prefix]}"))
        seen[prefix] += 1
    return tuple(result)


def _can_run(backend: Backend, gpu: Gpu) -> bool:
    return not gpu.remote and backend in _MAKERS_BACKENDS[card_maker(gpu.card)]


def on_backend(gpus: Sequence[Gpu], backend: Backend) -> tuple[Gpu, ...]:
    """Return the cards with `backend` for each that it can run. The others keep theirs, as in a mixed build."""
    local = [gpu for gpu in gpus if not gpu.remote]
    runnable = [gpu for gpu in local if _can_run(backend, gpu)]
    if local and not runnable:
        card = local[0].card
        others = " or ".join(map(backend_word, _MAKERS_BACKENDS[card_maker(card)]))
        raise InputError(f"--backend {backend_word(backend)} cannot run the {card.name}. Use {others}.")
    if all(gpu.backend is backend for gpu in runnable):
        return tuple(gpus)
    return numbered(replace(gpu, name=backend.value) if gpu in runnable else gpu for gpu in gpus)


def backend_notes(gpu: Gpu) -> list[Finding]:
    """Return a note for a card whose owners often use another backend than the one that was assumed."""
    maker = card_maker(gpu.card)
    if maker not in (Maker.AMD, Maker.INTEL):
        return []
    other = next(backend for backend in _MAKERS_BACKENDS[maker] if backend is not gpu.backend)
    message = f"Assumed that llama.cpp runs the {gpu.card.name} with {gpu.backend}."
    return [Finding(Code.DEVICE_NAME_ASSUMED, message, f"For a {other} build, add --backend {backend_word(other)}.")]
