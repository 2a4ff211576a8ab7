"""The progress of a download."""

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from gguf_tools.model import Model, Origin
from rigfit.views.console import console
from runtime.models.download import ensure_local


def download_with_progress(model: Model) -> Model:
    """Return the model on disk, with a progress bar if it has to be fetched."""
    if model.origin is not Origin.REMOTE:
        return ensure_local(model)
    columns = ("Downloading", BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn())
    with Progress(*columns, TimeRemainingColumn(), console=console(stderr=True)) as progress:
        task = progress.add_task("", total=None)
        return ensure_local(model, lambda done, total: progress.update(task, completed=done, total=total))
