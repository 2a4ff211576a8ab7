"""Models on disk: a file, any shard, a folder, or a download that is still in progress."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gguf_tools.assemble import Files, ModelFile
from gguf_tools.errors import InputError
from gguf_tools.header import MAGIC, read_header
from gguf_tools.model import Origin
from gguf_tools.shards import group_shards, is_model, is_projector, is_shard_name, shard_count, shard_names
from gguf_tools.sniff import CONVERT

# What browsers, download managers and llama.cpp call a file until it is whole.
_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".download", ".downloadInProgress")
_SEARCH_DEPTH = 3  # the hub's cache keeps files in snapshots/REVISION/QUANT


def expand(source: str) -> Path:
    """Return the absolute path, with links kept: in the hub's cache only the links have the shards' names."""
    if not source.strip() or "\0" in source:
        raise InputError("The model's name is empty or not a path. Give a GGUF file, hf:owner/repo or example:NAME.")
    return Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def read_local(source: str, path: Path) -> Files:
    path = _finished_name(path)
    given = _read_part(path) or _missing(source, path)
    count = shard_count(given.location, given.header.metadata)
    if count > 1 and not is_shard_name(path.name) and is_shard_name(path.resolve().name):
        return read_local(source, path.resolve())
    paths = [Path(name) for name in shard_names(str(path), count)]
    parts = [given if other == path else _read_part(other) for other in paths]
    absent = [other for other, part in zip(paths, parts, strict=True) if part is None]
    if absent:
        names = ", ".join(other.name for other in absent[:3]) + (", ..." if len(absent) > 3 else "")
        raise InputError(
            f"{len(absent)} of the model's {count} shards {'is' if len(absent) == 1 else 'are'} missing from "
            f"{path.parent}: {names}. Download every shard into that folder."
        )
    return Files(source, Origin.LOCAL, str(paths[0]), tuple(part for part in parts if part))


def models_in(folder: Path, *, projectors: bool = False, everywhere: bool = False) -> list[Path]:
    """Return one file of each model in the folder. Subfolders count if it has none itself, or with `everywhere`."""
    level, weights = [folder], False
    found: set[str] = set()
    for _ in range(_SEARCH_DEPTH + 1):
        entries = [entry for parent in level for entry in _entries(parent)]
        names = [str(_finished_name(entry)) for entry in entries if _is_gguf(entry)]
        found.update(name for name in names if (is_projector if projectors else is_model)(name))
        if found and not everywhere:
            break
        weights = weights or any(entry.suffix == ".safetensors" for entry in entries)
        level = [entry for entry in entries if entry.is_dir() and entry.name != "blobs"]
    if found:
        return [Path(group[0]) for group in group_shards(found)]
    if weights:
        raise InputError(f"{folder} holds a model in safetensors files, not a GGUF. {CONVERT}")
    raise InputError(f"{folder} holds no GGUF {'projector' if projectors else 'model'}. Give the file itself.")


def _entries(folder: Path) -> Iterator[Path]:
    try:
        yield from (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except PermissionError:
        return


def _is_gguf(path: Path) -> bool:
    if _finished_name(path).suffix.lower() == ".gguf":
        return not path.is_dir()
    if path.suffix or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:  # Ollama's blobs have no extension
        return file.read(len(MAGIC)) == MAGIC


def _finished_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in _UNFINISHED and path.stem.lower().endswith(".gguf") else path


def _read_part(path: Path) -> ModelFile | None:
    candidates = (path, *(Path(f"{path}{suffix}") for suffix in _UNFINISHED))
    # os.path's tests return False for a name that is too long, where Path's raise.
    present = [other for other in candidates if os.path.exists(other)]  # noqa: PTH110
    if not present:
        return None
    try:
        # Firefox holds the final name with an empty file while it fills the other.
        found = next((other for other in present if other.stat().st_size), present[0])
        if not found.is_file():
            raise InputError(f"{found} is not a regular file. Give a GGUF file that is on disk.")
        with found.open("rb", buffering=0) as file:
            header, size = read_header(file.read, str(found)), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions and its disk.") from error
    # aria2 gives a file its full length at once, and keeps a control file beside it until the end.
    return ModelFile(str(found), header, size, unfinished=found != path or os.path.exists(f"{path}.aria2"))  # noqa: PTH110


def _missing(source: str, path: Path) -> ModelFile:
    if os.path.islink(path):  # noqa: PTH114
        raise InputError(f"{path} is a link to {path.readlink()}, which does not exist. Is its disk mounted?")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) and not source.lower().endswith(".gguf"):
        raise InputError(f"{source} does not exist. For a Hugging Face repository, write hf:{source}.")
    raise InputError(f"{path} does not exist. MODEL is a GGUF file or folder, a URL, hf:owner/repo or example:NAME.")
