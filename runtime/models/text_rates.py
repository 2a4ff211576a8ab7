"""A model's measured acceptance and hit rate, kept so that later plans of it use them.

Each is a JSON file in text-rates/, in the data folder, and holds on any rig.

- `format`: 1.
- `model`: the `name`, `architecture` and `bytes` of the model that it applies to.
- `first_token`: for each kind of drafter, the chance that the first drafted token is accepted.
- `hit_odds`: the expert cache's measured odds of a hit over the assumed ones, or null.
"""

import hashlib
import json
from pathlib import Path

from fit.text_rates import TextRates
from gguf_tools.atomic import write_atomically
from gguf_tools.model import Model
from runtime.paths import data_folder

FORMAT = 1
_MOST_CHANCE, _MOST_ODDS = 2.0, 1e6  # beyond these, the file is damaged


def _identity(model: Model) -> dict[str, object]:
    """Return what stays the same when the file is moved or renamed."""
    return {"name": model.name, "architecture": model.architecture, "bytes": model.size}


def text_rates_path(model: Model) -> Path:
    key = hashlib.sha256(json.dumps(_identity(model), sort_keys=True).encode()).hexdigest()[:16]
    return data_folder() / "text-rates" / f"{key}.json"


def stored_text_rates(model: Model) -> TextRates:
    """Return no rates if there are none that can be used: a damaged file must not stop a plan."""
    try:
        stored = json.loads(text_rates_path(model).read_bytes())
        chances = {drafter: float(chance) for drafter, chance in stored["first_token"].items()}
        odds = None if stored["hit_odds"] is None else float(stored["hit_odds"])
    except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return TextRates()
    plausible = all(0 <= chance <= _MOST_CHANCE for chance in chances.values())
    plausible = plausible and (odds is None or 0 < odds <= _MOST_ODDS)
    return TextRates(chances, odds) if plausible and stored.get("format") == FORMAT else TextRates()


def store_text_rates(model: Model, newer: TextRates) -> Path:
    """Keep these rates, beside any others that the model has."""
    rates = stored_text_rates(model).updated(newer)
    stored = {"format": FORMAT, "model": _identity(model), "first_token": rates.first_token, "hit_odds": rates.hit_odds}
    path = text_rates_path(model)
    write_atomically(path, (json.dumps(stored, indent=2) + "\n").encode())
    return path
