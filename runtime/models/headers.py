"""A remote model from its headers alone."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from gguf_tools.assemble import Files, ModelFile
from gguf_tools.errors import InputError
from gguf_tools.header import Header, read_header
from gguf_tools.kinds import FileKind
from gguf_tools.local import read_local
from gguf_tools.model import Origin
from gguf_tools.shards import named_siblings, shard_count, shard_names, stem
from runtime.models import http, hub, store
from runtime.paths import cache_folder

_CONNECTIONS = 8


def read_remote(source: str, kind: FileKind) -> Files:
    """A model that is wholly downloaded comes back as a local one."""
    address = hub.parse_address(source)
    url = hub.choose_file(address, kind).url if address else source.partition("#")[0]
    try:
        fetched = _fetch_shards(url)
    except http.UnreachableError:
        first = _local_path(_pinned(url, ""), "")
        if address is None or not first.exists():
            raise
        return read_local(source, first)
    lead = next(iter(fetched.values()))[0]
    parts = tuple(ModelFile(_pinned(at, lead.commit), header, stamp.size) for at, (stamp, header) in fetched.items())
    paths = [_local_path(part.location, lead.version) for part in parts]
    if all(path.exists() for path in paths):
        return read_local(source, paths[0])
    for part in parts:
        if part.shard.missing:
            raise InputError(
                f"{http.shown(part.location)} is cut off on the server: it is {part.shard.missing:,} bytes shorter "
                "than its header says. Use another upload."
            )
    return Files(source, Origin.REMOTE, str(paths[0]), parts)


def file_name(url: str) -> str:
    """Return the name that a plain address is stored under."""
    name = re.sub(r"[\\/:\x00-\x1f]", "_", unquote(http.shown(url).rpartition("/")[2]))
    return name if name.strip(".") else "model.gguf"


def _local_path(url: str, version: str) -> Path:
    if address := hub.parse_address(url):
        return address.snapshot
    # The first shard's version is part of the folder's name, so that a replaced file is not taken for the old one.
    folder = store.digest(f"{stem(http.shown(url))} {version}")
    return cache_folder().absolute() / "downloads" / folder / file_name(url)


def _pinned(url: str, commit: str) -> str:
    """Name a hub file by its commit, so that what is downloaded later is what was planned."""
    address = hub.parse_address(url)
    if address is None:
        return url
    return replace(address, revision=commit if commit.isalnum() else hub.cached_commit(address)).url


def _fetch_shards(url: str) -> dict[str, tuple[http.Stamp, Header]]:
    """The name tells how many shards there are, so all are asked for before the first has answered."""
    base, mark, query = url.partition("?")
    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        jobs = {name: pool.submit(_fetch, name + mark + query) for name in dict.fromkeys([base, *named_siblings(base)])}
        names = shard_names(base, shard_count(http.shown(url), jobs[base].result()[1].metadata))
        for name in names:
            if isinstance(jobs[name].exception(), http.AbsentError):
                raise InputError(f"The shard {http.shown(name)} is missing on the server. Use another upload.")
        return {name + mark + query: jobs[name].result() for name in names}
    finally:
        pool.shutdown(cancel_futures=True)


def _fetch(url: str) -> tuple[http.Stamp, Header]:
    known, data = store.load_header(url) or (None, b"")
    try:
        stamp = http.stamp(url)
    except http.UnreachableError:
        if known is None:
            raise
        return known, read_header(io.BytesIO(data).read, http.shown(url))
    if known and stamp.etag and stamp.version == known.version:
        header = read_header(io.BytesIO(data).read, http.shown(url))
    else:
        header, data = _fetch_header(url)
    if stamp != known or not stamp.etag:
        store.save_header(url, stamp, data)
    return stamp, header


def _fetch_header(url: str) -> tuple[Header, bytes]:
    seen = bytearray()
    with closing(http.chunks(url)) as stream:

        def read(_: int) -> bytes:
            chunk = next(stream, b"")
            seen.extend(chunk)
            return chunk

        header = read_header(read, http.shown(url))
    return header, bytes(seen[: header.length])
