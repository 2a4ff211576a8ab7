"""The folder in which one served model's conversations wait for the next start.

    index.json   the format, the identity, and the conversations, the latest first
    states/      one file for each, as the engine wrote it, named after its SHA-256
    prompts/     where llama-server logs prompts while it runs

A new index takes the place of the old one in one step, and only then are the old states deleted.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from fit.units import GIB
from gguf_tools.atomic import write_atomically
from gguf_tools.errors import InputError, RigfitError
from runtime.paths import cache_folder

FORMAT = 1
MOST_BYTES = 64 * GIB  # for one model, and never more than half of the disk's free space

Prompt = str | list[int]


class UnusableError(RigfitError):
    """What was saved cannot be restored. The message says why."""


class Saved(BaseModel, frozen=True):
    filename: str = Field(pattern=r"^\w+$")
    slot: int | None = Field(ge=0)  # the engine's slot that held it; None: it was only in RAM


class _Numbered(BaseModel):
    format: int = FORMAT


class Index(_Numbered):
    identity: dict[str, str]
    conversations: list[Saved]
    prompts: list[Prompt]  # by which llama-server's conversations in RAM can be called up again


@dataclass(frozen=True)
class Store:
    folder: Path
    identity: Mapping[str, str]
    most_bytes: int = MOST_BYTES

    @property
    def states_folder(self) -> Path:
        return self.folder / "states"

    @property
    def prompts_folder(self) -> Path:
        return self.folder / "prompts"

    @property
    def _index_path(self) -> Path:
        return self.folder / "index.json"

    def room(self) -> int:
        """Return how many bytes may be saved now."""
        return min(self.most_bytes, shutil.disk_usage(self.folder).free // 2)

    def read(self) -> Index | None:
        """Return what was saved, or None if nothing was. Raise UnusableError if it is stale or damaged."""
        try:
            data = self._index_path.read_bytes()
            if _Numbered.model_validate_json(data).format > FORMAT:
                raise UnusableError("a newer rigfit saved them")
            index = Index.model_validate_json(data)
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            raise UnusableError(f"{self._index_path} is damaged") from None
        if changed := [part for part, value in self.identity.items() if index.identity.get(part, "") != value]:
            raise UnusableError(f"they were saved with another {', '.join(changed)}")
        return index

    def require_whole(self, saved: Saved) -> None:
        path = self.states_folder / saved.filename
        if not path.is_file() or _digest(path) != saved.filename:
            raise UnusableError("its file is damaged or missing")

    def size_of(self, saved: Saved) -> int:
        path = self.states_folder / saved.filename
        return path.stat().st_size if path.is_file() else 0

    def adopt(self, written: Saved) -> Saved:
        """Return a file that the engine has just written, now on the disk for sure and under its lasting name."""
        path = self.states_folder / written.filename
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        path.chmod(0o600)
        return Saved(filename=path.replace(path.with_name(_digest(path))).name, slot=written.slot)

    def commit(self, conversations: Sequence[Saved], prompts: Iterable[Prompt]) -> None:
        index = Index(identity=dict(self.identity), conversations=list(conversations), prompts=list(prompts))
        write_atomically(self._index_path, index.model_dump_json().encode(), mode=0o600)
        self.sweep(conversations)

    def sweep(self, kept: Sequence[Saved]) -> None:
        """Delete every other state."""
        filenames = {saved.filename for saved in kept}
        for path in self.states_folder.iterdir():
            if path.name not in filenames:
                path.unlink()


@contextlib.contextmanager
def open_store(name: str, identity: Mapping[str, str]) -> Iterator[Store]:
    """Yield the store of a preset's name or a model's path, which no other server can use meanwhile."""
    from filelock import FileLock, Timeout

    folder = cache_folder() / "conversations" / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    store = Store(folder, identity)
    with contextlib.ExitStack() as held:
        try:
            for private in (folder.parent, folder, store.states_folder, store.prompts_folder):
                private.mkdir(parents=True, exist_ok=True)
                private.chmod(0o700)
            held.enter_context(FileLock(folder / "lock", timeout=0, mode=0o600))
        except Timeout:
            raise InputError(
                f"Another server is keeping the conversations of {name}. Stop it, or leave out --keep-conversations."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot keep conversations in {folder}: {error.strerror}. See RIGFIT_HOME.") from None
        yield store


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
