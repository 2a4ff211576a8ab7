"""The GGUFs in a folder, and what each one is, at the cost of a few kilobytes a file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gguf_tools.errors import InputError
from gguf_tools.header import MAGIC, read_leading_keys
from gguf_tools.kinds import FileKind, declared_kind, kind_of, mentions_drafting, named_kind
from gguf_tools.local import finished_name, read_local
from gguf_tools.shards import group_shards, is_piece, is_shard_name, join_pieces
from gguf_tools.sniff import CONVERT

_SEARCH_DEPTH = 3  # the hub's cache keeps files in snapshots/REVISION/QUANT
# A file with fewer tensors than these allow may hold only NextN blocks, which its tensor table shows.
_TENSORS_PER_BLOCK = 4
_TENSORS_PER_SIDECAR = 64


@dataclass(frozen=True)
class Glance:
    """What the start of a header tells."""

    kind: FileKind
    metadata: Mapping[str, object]  # at least the keys before the vocabulary


def glance_at(path: Path) -> Glance:
    """Return a file's kind and first keys. The whole header is read only if those leave the kind in doubt."""
    if path.is_file():
        with path.open("rb", buffering=0) as file:
            metadata, tensors = read_leading_keys(file.read, str(path))
        if kind := declared_kind(metadata) or _surely_a_model(path, metadata, tensors):
            return Glance(kind, metadata)
    model = read_local(str(path), path).model
    return Glance(kind_of(model), model.metadata)


def _surely_a_model(path: Path, metadata: Mapping[str, object], tensors: int) -> FileKind | None:
    architecture = metadata.get("general.architecture")
    blocks = metadata.get(f"{architecture}.block_count")
    if not isinstance(blocks, int) or blocks < 1:
        return None
    has_nextn = bool(metadata.get(f"{architecture}.nextn_predict_layers"))
    if is_shard_name(path.name):  # the first shard may hold no tensors at all
        in_doubt = has_nextn and mentions_drafting(path.name)
    elif has_nextn:
        in_doubt = tensors < _TENSORS_PER_BLOCK * blocks + _TENSORS_PER_SIDECAR
    else:
        in_doubt = tensors == 0
    return None if in_doubt else FileKind.MODEL


def kind_at(path: Path) -> FileKind:
    """Return a file's kind by its header, or by its name if the header cannot be read."""
    try:
        return glance_at(path).kind
    except (InputError, OSError):
        return named_kind(str(path))


def levels(folder: Path, depth: int = _SEARCH_DEPTH) -> Iterator[list[Path]]:
    """Yield the files in the folder, then those in its subfolders, and so on."""
    folders = [folder]
    seen = set()
    for _ in range(depth + 1):
        files: list[Path] = []
        subfolders: list[Path] = []
        for parent in folders:
            real = os.path.realpath(parent)
            if real not in seen:  # links may lead in a circle
                seen.add(real)
                _sort_children(parent, files, subfolders)
        yield files
        folders = sorted(subfolders)


def _sort_children(folder: Path, files: list[Path], subfolders: list[Path]) -> None:
    with suppress(OSError):
        for child in folder.iterdir():
            if child.name.startswith("."):
                continue
            if not os.path.isdir(child):  # noqa: PTH112 (Path.is_dir raises without permission)
                files.append(child)
            elif child.name != "blobs":  # the hub's cache has links to these, with better names
                subfolders.append(child)


def first_shards(files: list[Path]) -> list[Path]:
    """Return one file of each GGUF among these, under the name that it has when its download is done."""
    names = {str(finished_name(file)) for file in files if _is_gguf(file)}
    return [Path(group[0]) for group in group_shards(names)]


def _is_gguf(path: Path) -> bool:
    if finished_name(path).suffix.lower() == ".gguf":
        return True
    if path.suffix or not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises without permission)
        return False
    with suppress(OSError), path.open("rb") as file:  # Ollama's blobs have no extension
        return file.read(len(MAGIC)) == MAGIC
    return False


def find_in(folder: Path, kind: FileKind, *, everywhere: bool = False) -> list[Path]:
    """Return one file of each GGUF of this kind. Subfolders count if the folder has none, or with `everywhere`."""
    found: list[Path] = []
    for files in levels(folder):
        found += [path for path in first_shards(files) if kind_at(path) is kind]
        if found and not everywhere:
            break
    return sorted(found, key=str)


def nothing_in(folder: Path, kind: FileKind) -> InputError:
    """Return the error for a folder without a GGUF of this kind, which names what it holds instead."""
    files = sorted(file for level in levels(folder) for file in level)
    for file in files:
        if is_piece(file.name):
            return join_pieces(str(file))
    if any(file.suffix == ".safetensors" for file in files):
        return InputError(f"{folder} holds a model in safetensors files, not a GGUF. {CONVERT}")
    if kind is FileKind.MODEL and find_in(folder, FileKind.DRAFTER):
        return InputError(f"{folder} holds only a drafter. Give the model that it belongs to, and this with --draft.")
    return InputError(f"{folder} holds no GGUF {kind}. Give the file itself.")
