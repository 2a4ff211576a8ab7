"""Making sure that a model's weights are on disk."""

from collections.abc import Callable
from pathlib import Path

from fit.units import show_size
from gguf_tools.errors import InputError
from gguf_tools.local import read_local
from gguf_tools.model import Model, Origin


def ensure_local(model: Model, on_progress: Callable[[int, int], None] | None = None) -> Model:
    """Download a remote model, calling `on_progress(bytes done, bytes in all)`. Refuse one that cannot be run."""
    if model.origin is Origin.EXAMPLE:
        raise InputError(
            f"{model.source} is a generated header with no weights, so it can be planned but not run. "
            "Give a GGUF file, or hf:owner/repo:quant."
        )
    if model.origin is Origin.REMOTE:
        from runtime.models.transfer import download

        download(model, on_progress or (lambda done, total: None))
        planned, model = model, read_local(model.source, Path(model.path)).model
        if model.tensors != planned.tensors:
            raise InputError(f"{model.source} changed on the server after it was planned. Run the command again.")
    for shard in model.shards:
        if shard.missing:
            amount = f" ({show_size(shard.missing)} short)" if shard.missing > 1 else ""
            raise InputError(
                f"{shard.location} is incomplete{amount}: its download is in progress, or was cut off. "
                "Let it finish, or resume it."
            )
    return model
