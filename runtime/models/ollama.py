"""Ollama's store: manifests/HOST/NAMESPACE/MODEL/TAG is JSON that names the files in blobs/."""

import glob
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_tools.errors import InputError
from gguf_tools.kinds import FileKind
from gguf_tools.shards import quant_in
from runtime.models import stores

PREFIX = "ollama:"
_DEFAULT_PARTS = ("registry.ollama.ai", "library")  # a name may leave out the host, or both
_DEFAULT_TAG = "latest"
_MEDIA_TYPE = "application/vnd.ollama.image."
_LARGEST_MANIFEST = 2**22  # bytes; one with a layer for each tensor has some hundred thousand
_MALFORMED = (ValueError, LookupError, TypeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Manifest:
    path: Path

    @property
    def store(self) -> Path:
        return self.path.parents[4]

    @property
    def source(self) -> str:
        """The name that `ollama list` shows, as a MODEL."""
        *parts, tag = self.path.parts[-4:]
        for default in _DEFAULT_PARTS:
            if parts[0] != default:
                break
            parts.pop(0)
        return f"{PREFIX}{'/'.join(parts)}:{tag}"

    def layer(self, kind: FileKind) -> tuple[Path, int] | None:
        """Return the blob that holds a GGUF of this kind, and its length when it is whole."""
        wanted = _MEDIA_TYPE + (FileKind.MODEL if kind is FileKind.DRAFTER else kind)
        try:
            for layer in _read_json(self.path)["layers"] or []:
                if layer["mediaType"] == wanted:
                    return self._blob_named(layer["digest"]), int(layer.get("size", 0))
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}. Check its permissions.") from error
        except _MALFORMED as error:
            raise InputError(f"The manifest of {self.source} is damaged. {self.pull_again}") from error
        return None

    def blob(self, kind: FileKind) -> Path:
        """Return the whole GGUF of this kind, or raise an error that says what Ollama has instead."""
        layer = self.layer(kind)
        if layer is None and kind in (FileKind.PROJECTOR, FileKind.ADAPTER):
            raise InputError(f"{self.source} has no {kind} in a file of its own. Give another file, or none.")
        if layer is None:
            raise InputError(
                f"{self.source} has no GGUF on this machine: it runs in Ollama's cloud, or is in another format. "
                "Give a GGUF of it, such as hf:owner/repo:quant."
            )
        path, size = layer
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises without permission)
            raise InputError(f"{self.source} has lost its file {path}. {self.pull_again}")
        if path.stat().st_size < size:
            raise InputError(f"{self.source} is cut off: {path} is shorter than its manifest says. {self.pull_again}")
        return path

    def quant(self) -> str | None:
        """Return the quant that `ollama show` names."""
        with suppress(OSError, *_MALFORMED):
            config = self._blob_named(_read_json(self.path)["config"]["digest"])
            return quant_in(_read_json(config)["file_type"])
        return None

    def _blob_named(self, digest: str) -> Path:
        (sha256,) = re.findall(r"\Asha256[:-]([0-9a-f]{64})\Z", digest)
        return blob_path(self.store, sha256)

    @property
    def pull_again(self) -> str:
        return f"Remove {self.source.removeprefix(PREFIX)} with `ollama rm`, and get it again with `ollama pull`."


def _read_json(path: Path) -> Any:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError("not a file")
    with path.open("rb") as file:
        return json.loads(file.read(_LARGEST_MANIFEST))


def blob_path(store: Path, sha256: str) -> Path:
    return store / "blobs" / f"sha256-{sha256}"


def manifests_in(store: Path) -> list[Manifest]:
    # Unlike Path.glob, this passes over hidden files and folders that cannot be read.
    names = glob.glob("*/*/*/*", root_dir=store / "manifests")  # noqa: PTH207
    return [Manifest(store / "manifests" / name) for name in sorted(names)]


def manifests_at(path: Path) -> list[Manifest]:
    """Return those that a path stands for, if it is a store, the folder around one, or lies in its manifests/."""
    path = path.absolute()
    around = [folder.parent for folder in (path, *path.parents[:4]) if folder.name == "manifests"]
    for store in (path, path / "models", *around):
        if os.path.isdir(store / "blobs"):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
            return [manifest for manifest in manifests_in(store) if manifest.path.is_relative_to(path)]
    return []


def installed() -> list[Manifest]:
    return [manifest for store in stores.ollama_folders() for manifest in manifests_in(store)]


def source_of(manifest: Manifest) -> str:
    """Return a MODEL for it: its name, or its path if it is in a store that the name would not reach."""
    return manifest.source if manifest.store in stores.ollama_folders() else str(manifest.path)


def is_ollama(source: str) -> bool:
    return source.lower().startswith(PREFIX)


def find_manifest(source: str) -> Manifest:
    """Return the model that Ollama would run for this name. Without a tag, a model's only one will do too."""
    name, tag = _name_and_tag(source)
    manifests = installed()
    tags = [manifest for manifest in manifests if _name_and_tag(manifest.source)[0] == name]
    for manifest in tags:
        if manifest.path.name.lower() == (tag or _DEFAULT_TAG):
            return manifest
    if len(tags) == 1 and not tag:
        return tags[0]
    if not manifests:
        raise InputError(
            f"{source} was not found: Ollama has no models that you may read. "
            "Get it with `ollama pull`, or set OLLAMA_MODELS to the folder that holds manifests/ and blobs/."
        )
    names = "".join(f"\n  {manifest.source}" for manifest in (tags or manifests)[:20])
    raise InputError(f"Ollama has no model {source}. Get it with `ollama pull`, or give one that it has:{names}")


def _name_and_tag(source: str) -> tuple[str, str]:
    """Return HOST/NAMESPACE/MODEL and the tag, in lower case as Ollama compares them."""
    parts = source[len(PREFIX) :].strip().strip("/").lower().split("/")
    parts[-1], _, tag = parts[-1].partition(":")
    left_out = _DEFAULT_PARTS[: max(0, 3 - len(parts))]
    return "/".join((*left_out, *parts)), tag
