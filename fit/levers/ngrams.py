"""Drafts that repeat what the context already holds. They cost no VRAM, and help only when a reply repeats text."""

from fit.job import Job
from fit.launch import Launch
from fit.llamacpp.limits import OFFLOAD_MIN_BATCH
from fit.llamacpp.offload import offload_min_batch

_KIND = "ngram-mod"
_LEAST_USEFUL = 8


def ngram_flags(job: Job, launch: Launch) -> tuple[str, ...]:
    """Return llama-server's flags for n-gram drafts that upload no weights, or nothing if they would not help.

    A recurrent model decodes again after each wrong guess, and lost a quarter of its speed in the one published run.
    """
    settings, placement = launch.settings, launch.placement
    if job.engine.python or not job.engine.lists_spec_type(_KIND) or not job.engine.knows("--spec-ngram-mod-n-max"):
        return ()
    if settings.spec_type or settings.draft_tokens or settings.embeddings:
        return ()
    if any(layer.state_bytes for layer in job.model.layers):
        return ()
    if not (placement.has_weights_in_ram and placement.devices):
        return ("--spec-type", _KIND)
    # Every slot's draft is verified in one batch, with the token before it. The cache serves only small batches too.
    most_batch = min(offload_min_batch(settings), OFFLOAD_MIN_BATCH) - 1
    longest = most_batch // settings.n_parallel - 1
    if longest < _LEAST_USEFUL:
        return ()
    return (
        "--spec-type",
        _KIND,
        "--spec-ngram-mod-n-min",
        str(longest * 3 // 4),
        "--spec-ngram-mod-n-max",
        str(longest),
    )
