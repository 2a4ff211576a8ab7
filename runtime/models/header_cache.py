"""The cache of remote headers and listings. A record is a line of JSON, then a zlib stream; a bad one is a miss."""

import hashlib
import json
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gguf_tools.atomic import write_atomically
from runtime.models.http import Stamp
from runtime.paths import cache_folder

_FORMAT = 1


def save_header(url: str, stamp: Stamp, header: bytes) -> None:
    _save(url, {"stamp": asdict(stamp)}, header)


def load_header(url: str) -> tuple[Stamp, bytes] | None:
    with suppress(OSError, ValueError, KeyError, TypeError, zlib.error):
        fields, header = _load(url)
        return Stamp(**fields["stamp"]), header
    return None


def save_listing(url: str, paths: list[str]) -> None:
    _save(url, {}, json.dumps(paths).encode())


def load_listing(url: str) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError, zlib.error):
        return [str(path) for path in json.loads(_load(url)[1])]
    return []


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def _save(url: str, fields: dict[str, object], body: bytes) -> None:
    with suppress(OSError):  # a read-only or full cache only costs time
        write_atomically(
            _path(url), json.dumps({"format": _FORMAT, **fields}).encode() + b"\n" + zlib.compress(body, 1)
        )


def _load(url: str) -> tuple[Any, bytes]:
    line, _, body = _path(url).read_bytes().partition(b"\n")
    fields = json.loads(line)
    if fields["format"] != _FORMAT:
        raise ValueError("another version's record")
    return fields, zlib.decompress(body)


def _path(url: str) -> Path:
    return cache_folder() / "remote" / digest(url)
