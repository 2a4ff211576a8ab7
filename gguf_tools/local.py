"""Models on disk: a file, any shard, or a download that is still in progress.

A download is in progress if every header is whole, and a shard was written in the last hour or has a downloader's mark.
The marks are aria2's control file and the endings .part, .partial, .incomplete, .crdownload, .download and
.downloadInProgress. Such a model can be planned, with a warning, but not run. Otherwise, missing data is an error.
"""

import os
import re
from pathlib import Path

from gguf_tools.assemble import Files, ModelFile
from gguf_tools.errors import InputError
from gguf_tools.header import read_header
from gguf_tools.model import Origin
from gguf_tools.shards import is_piece, is_shard_name, join_pieces, shard_count, shard_names

# What browsers, download managers and llama.cpp call a file until it is whole.
_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".download", ".downloadInProgress")


def expand(source: str) -> Path:
    """Return the absolute path, with links kept: in the hub's cache only the links have the shards' names."""
    if not source.strip() or "\0" in source:
        raise InputError("The model's name is empty or not a path. Give a GGUF file, hf:owner/repo or example:NAME.")
    return Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def read_local(source: str, path: Path) -> Files:
    """Return the headers of all the shards, given the path of any one."""
    if is_piece(path.name):
        raise join_pieces(str(path))
    path = finished_name(path)
    given = _read_file(path)
    if given is None:
        raise _missing(source, path)
    count = shard_count(given.location, given.header.metadata)
    if count > 1 and not is_shard_name(path.name) and is_shard_name(path.resolve().name):
        return read_local(source, path.resolve())
    paths = [Path(name) for name in shard_names(str(path), count)]
    files = {other: given if other == path else _read_file(other) for other in paths}
    if absent := [other for other, file in files.items() if file is None]:
        raise missing_shards(absent, count)
    return Files(source, Origin.LOCAL, str(paths[0]), tuple(filter(None, files.values())))


def missing_shards(absent: list[Path], count: int) -> InputError:
    names = ", ".join(path.name for path in absent[:3])
    if len(absent) > 3:
        names += ", ..."
    verb = "is" if len(absent) == 1 else "are"
    return InputError(
        f"{len(absent)} of the model's {count} shards {verb} missing from {absent[0].parent}: {names}. "
        "Download every shard into that folder."
    )


def finished_name(path: Path) -> Path:
    """Return the name that a file will have when its download is done."""
    if path.suffix in _UNFINISHED and path.stem.lower().endswith(".gguf"):
        return path.with_suffix("")
    return path


def _read_file(path: Path) -> ModelFile | None:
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
            header = read_header(file.read, str(found))
            size = os.fstat(file.fileno()).st_size
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions and its disk.") from error
    # aria2 gives a file its full length at once, and keeps a control file beside it until the end.
    unfinished = found != path or os.path.exists(f"{path}.aria2")  # noqa: PTH110
    return ModelFile(str(found), header, size, unfinished)


def _missing(source: str, path: Path) -> InputError:
    if os.path.islink(path):  # noqa: PTH114
        return InputError(f"{path} is a link to {path.readlink()}, which does not exist. Is its disk mounted?")
    if not source.lower().endswith(".gguf"):
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source):
            return InputError(f"{source} does not exist. For a Hugging Face repository, write hf:{source}.")
        if re.fullmatch(r"\w[\w.-]+:[\w.-]+", source):
            return InputError(f"{source} does not exist. For one of Ollama's models, write ollama:{source}.")
    return InputError(
        f"{path} does not exist. MODEL is a GGUF file or folder, a URL, hf:owner/repo, ollama:NAME or example:NAME. "
        "`rigfit list` shows the models on this machine."
    )
