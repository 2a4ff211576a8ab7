"""Where built and downloaded things for development are kept: outside the checkout, shared between runs."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

CACHE = Path(os.environ.get("RIGFIT_DEV_CACHE") or Path.home() / ".cache" / "rigfit-dev").expanduser().resolve()


def edition(*sources: Path) -> str:
    """Return a name for what is made from these files, so that a change to one makes it again."""
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]


def made(name: str, make: Callable[[Path], None]) -> Path:
    """Return the cache's file or folder `name`, which `make` writes at the path it is given if it is missing.

    It gets its name only when it is whole, so a step that was interrupted runs again.
    """
    path = CACHE / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = path.with_name(f"{path.name}.partial")
            if partial.is_dir():
                shutil.rmtree(partial)
            make(partial)
            partial.replace(path)
    return path
