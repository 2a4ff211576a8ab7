"""Where rigfit keeps things. `RIGFIT_HOME` moves all of it."""

import os
from pathlib import Path

import platformdirs


def data_folder() -> Path:
    """Return the folder of what the user would miss: presets and calibrations."""
    home = os.environ.get("RIGFIT_HOME")
    return Path(home).expanduser() if home else platformdirs.user_data_path("rigfit", appauthor=False)


def cache_folder() -> Path:
    """Return the folder of what can be fetched or measured again."""
    home = os.environ.get("RIGFIT_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("rigfit", appauthor=False)
