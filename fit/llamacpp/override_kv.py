"""`--override-kv`: the model as the engine sees it once its keys are replaced."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fit.llamacpp.options import Given
from fit.llamacpp.values import INT32, csv_row, refusal
from gguf_tools.header import Metadata
from gguf_tools.layers import read_layers
from gguf_tools.limits import check_hyper_parameters
from gguf_tools.model import Model

_ENTRY = re.compile(r"([^=]{0,127})=(?:int:\s*([-+]?[0-9]{1,19})?.*|bool:(true|false)|float:.*|str:.*)", re.DOTALL)

Keys = tuple[tuple[str, int], ...]


def overridden_keys(uses: Sequence[Given]) -> Keys:
    """Return the whole numbers and switches, which are all that sizes depend on (string_parse_kv_override)."""
    keys: dict[str, int] = {}
    for given in uses:
        for entry in csv_row(given):
            if not (match := _ENTRY.fullmatch(entry)):
                raise refusal(given, "is not KEY=TYPE:VALUE, with a type of int, float, bool or str")
            if match[3]:
                keys.setdefault(match[1], match[3] == "true")  # the loader keeps the first of a name
            elif match[2] and abs(int(match[2])) < 2 * INT32:
                keys.setdefault(match[1], int(match[2]))
    return tuple(keys.items())


def with_keys(model: Model, keys: Keys) -> Model:
    changes = {key: value for key, value in keys if key.startswith(f"{model.architecture}.")}
    if not changes:
        return model
    metadata = Metadata()
    metadata.update({**model.metadata, **changes})
    if isinstance(model.metadata, Metadata):
        metadata.encoded = {key: data for key, data in model.metadata.encoded.items() if key not in changes}
        metadata.lengths = model.metadata.lengths
    check_hyper_parameters("With --override-kv, the model", metadata)
    return replace(model, metadata=metadata, layers=read_layers(metadata, model.tensors))
