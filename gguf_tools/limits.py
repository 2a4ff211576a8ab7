"""How large anything in a header may be. Each limit is far above published models."""

from collections.abc import Mapping

from gguf_tools.errors import InputError

HEADER_BYTES = 128 * 2**20
STRING_BYTES = 64 * 2**20
KEY_BYTES = 65_535  # the GGUF specification's own limit
NAME_BYTES = 1024
KEYS = 65_536  # arrays inside arrays count too
ARRAY_ITEMS = 2**23
NESTING = 8
TENSORS = 65_536
DIMENSIONS = 4  # GGML_MAX_DIMS
TENSOR_ELEMENTS = 2**44
ALIGNMENT = 2**20
SHARDS = 4096

# By the end of the key: what the planner loops over, or multiplies.
HYPER_PARAMETERS = (
    (("block_count", "_layers", "_interval", "_pattern"), 4096),
    (("head_count", "head_count_kv", "expert_count", "used_count", "shared_count", "group_count"), 65_536),
    (("context_length", "sliding_window"), 2**32 - 1),
    (("_length", "_length_mla", "_length_swa", "_rank", "_size", "_dim", "_kernel", "dimension_count"), 2**26),
)


def past_limit(name: str, what: str, value: int, limit: int) -> InputError:
    return InputError(
        f"{name} declares {what} of {value:,}, past rigfit's limit of {limit:,}. "
        "The file is probably damaged: download it again."
    )


def check_hyper_parameters(name: str, metadata: Mapping[str, object]) -> None:
    prefix = f"{metadata.get('general.architecture')}."
    for key, value in metadata.items():
        limit = _limit_of(key) if key.startswith(prefix) else None
        if limit is None:
            continue
        items = value if isinstance(value, tuple) else (value,)
        for item in items:
            if isinstance(item, int) and abs(item) > limit:
                raise past_limit(name, f"a {key[:100]}", item, limit)


def _limit_of(key: str) -> int | None:
    return next((limit for endings, limit in HYPER_PARAMETERS if key.endswith(endings)), None)
