"""Hugging Face repositories: the ways to name one, what it holds, and its place in the standard cache."""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote

import httpx
from huggingface_hub import constants

from gguf_tools.errors import InputError
from gguf_tools.kinds import FileKind, mentions_drafting, named_kind
from gguf_tools.shards import group_shards, is_piece, join_pieces, quant_in, stem
from gguf_tools.sniff import CONVERT
from runtime.models import copies, header_cache, http, stores

_DEFAULT_QUANT = "Q4_K_M"  # as for llama.cpp's -hf
_PAGES = 200
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_SHORT = re.compile(rf"{_REPO}(@(?P<revision>[^:/]+))?(/(?P<path>[^:]*))?(:(?P<quant>.*))?", re.ASCII)
_PAGE = re.compile(rf"{_REPO}/(blob|resolve|raw|tree)/(?P<revision>refs/pr/\d+|[^/]+)(/(?P<path>.*))?", re.ASCII)


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str = "main"
    path: str = ""  # a file or a folder
    quant: str = ""

    @property
    def names_file(self) -> bool:
        return self.path.lower().endswith(".gguf")

    @property
    def url(self) -> str:
        return f"{_endpoint()}/{self.repo}/resolve/{quote(self.revision, safe='')}/{quote(self.path)}"

    @property
    def source(self) -> str:
        revision = "" if self.revision == "main" else f"@{quote(self.revision, safe='')}"
        return f"hf:{self.repo}{revision}{self.path and '/'}{self.path}{self.quant and ':'}{self.quant}"

    @property
    def folder(self) -> Path:
        return copies.repo_folder(stores.hub_cache(), self.repo)

    @property
    def snapshot(self) -> Path:
        """Where the file or folder is once downloaded, if the revision is a commit."""
        return self.folder / "snapshots" / self.revision / self.path


def parse_address(source: str) -> Address | None:
    """Return None for an address that is not in a model repository."""
    short = re.match(r"(?i)hf:(//)?", source)
    site = short or re.match(rf"(?i){re.escape(_endpoint())}/|(https?://)?(www\.)?(huggingface|hf)\.co/", source)
    if site is None:
        return None
    rest, _, query = source[site.end() :].partition("#")[0].partition("?")
    match = _PAGE.fullmatch(rest) or _SHORT.fullmatch(rest)
    if match is None and short:
        raise InputError(f"{source} is not a repository's name. Write hf:owner/repo or hf:owner/repo:quant.")
    if match is None or rest.startswith(("datasets/", "spaces/")):
        return None
    if not short and match.re is _SHORT and (match["path"] or rest.lower().endswith(".gguf")):
        return None
    path = unquote(match["path"] or "").strip("/") or parse_qs(query).get("show_file_info", [""])[0]
    revision = unquote(match["revision"] or "main")
    if not is_safe(path) or not is_safe(revision):
        raise InputError(f"{source} points outside its repository. Check the address.")
    return Address(match["repo"], revision, path, (match.groupdict().get("quant") or "").strip())


def is_safe(path: str) -> bool:
    """Whether the path stays inside the folder that it is joined to, on any system."""
    return re.search(r"^/|(^|/)\.\.?(/|$)|[\\:\x00-\x1f]", path) is None


def offers(address: Address, kind: FileKind = FileKind.MODEL) -> dict[str, Address]:
    """Return the first file of each GGUF of this kind there, by the shortest source that names it alone."""
    if is_piece(address.path):
        raise join_pieces(address.source)
    if address.names_file:
        return {address.source: address}
    files = [path for path in _listing(address) if path.startswith(address.path and f"{address.path}/")]
    firsts = _first_shards(files, kind)
    if kind is FileKind.DRAFTER and not firsts:
        firsts = _first_shards(files, FileKind.MODEL)  # a small model will do as a draft
    chosen = _matching(address, firsts)
    if not chosen:
        raise _nothing_in(address, files, kind)
    uses = Counter(map(quant_in, firsts))
    found = {}
    for path in chosen:
        file, quant = replace(address, path=path, quant=""), quant_in(path)
        found[replace(address, quant=quant).source if quant and uses[quant] == 1 else file.source] = file
    return found


def _first_shards(files: list[str], kind: FileKind) -> list[str]:
    wanted = [path for path in files if path.lower().endswith(".gguf") and named_kind(path) is kind]
    return [group[0] for group in group_shards(wanted)]


def _nothing_in(address: Address, files: list[str], kind: FileKind) -> InputError:
    pieces = [path for path in files if is_piece(path)]
    if asked_for := _matching(address, pieces):
        return join_pieces(replace(address, path=asked_for[0], quant="").source)
    if others := _first_shards(files, kind):
        known = ", ".join(sorted({quant_in(path) or stem(path) for path in others}))
        return InputError(f"{address.repo} has no quant called {address.quant}. It has: {known}.")
    if kind is FileKind.MODEL and _first_shards(files, FileKind.DRAFTER):
        fix = "It has only drafters: give the model that they belong to, and this with --draft."
    elif any(path.endswith(".safetensors") for path in files):
        fix = f"It has safetensors files. {CONVERT}"
    else:
        fix = "Check the name."
    return InputError(f"{address.source} has no GGUF {kind}. {fix}")


def choose_file(address: Address, kind: FileKind) -> Address:
    """Return the only such file, else the only Q4_K_M. Names that may be a drafter's come last for a model."""
    found = offers(address, kind)
    files = list(found.values())
    drafting = [file for file in files if mentions_drafting(file.path)]
    plain = [file for file in files if file not in drafting]
    likely = (drafting if kind is FileKind.DRAFTER else plain) or files
    usual = [file for file in likely if quant_in(file.path) == _DEFAULT_QUANT]
    for candidates in (likely, usual):
        if len(candidates) == 1:
            return candidates[0]
    names = "".join(f"\n  {source}" for source in found)
    raise InputError(f"{address.source} has {len(found)} models. Give one, or run `rigfit compare` on them all:{names}")


def cached_commit(address: Address) -> str:
    """Return the commit that the hub's cache last saw for this revision."""
    ref = address.folder / "refs" / address.revision
    commit = ref.read_text(encoding="ascii", errors="replace").strip() if ref.is_file() else ""
    return commit if commit.isalnum() else address.revision


def _matching(address: Address, paths: list[str]) -> list[str]:
    asked = stem(address.quant).upper()
    if not asked:
        return paths
    exact = [path for path in paths if asked in (quant_in(path), stem(path).upper(), Path(stem(path)).name.upper())]
    word = re.compile(rf"(^|[-./]){re.escape(asked)}($|[-./])")
    return exact or [path for path in paths if word.search(stem(path).upper())]


def known_files(address: Address) -> list[str]:
    """Return the paths of the repository's files, without asking the hub again if it was ever asked."""
    return list(filter(is_safe, header_cache.load_listing(_listing_url(address)))) or _listing(address)


def _listing_url(address: Address) -> str:
    return f"{_endpoint()}/api/models/{address.repo}/tree/{quote(address.revision, safe='')}?recursive=true"


def _listing(address: Address) -> list[str]:
    """Return the paths of the repository's files: those that are known here, if the hub cannot be reached."""
    url = _listing_url(address)
    try:
        paths = _fetch_listing(url)
    except http.UnreachableError:
        paths = header_cache.load_listing(url) or copies.stored_paths(address.repo)
        if not paths:
            raise
    else:
        header_cache.save_listing(url, paths)
    return list(filter(is_safe, paths))


def _fetch_listing(url: str) -> list[str]:
    paths: list[str] = []
    for _ in range(_PAGES):
        entries, following = _page(url)
        paths += entries
        if following is None:
            return paths
        url = following
    raise InputError(f"{http.shown(url)} lists more than {_PAGES} pages of files. Give the address of one file.")


def _page(url: str, retries: int = 2) -> tuple[list[str], str | None]:
    try:
        with http.request("GET", url, {}) as response:
            paths = [str(entry["path"]) for entry in json.loads(response.read()) if entry["type"] == "file"]
            following = response.links.get("next")
            return paths, str(response.url.join(following["url"])) if following else None
    except (httpx.RequestError, ValueError, KeyError, TypeError) as error:
        if retries:
            return _page(url, retries - 1)
        raise http.UnreachableError(
            f"{http.shown(url)} did not answer with a list of files. Check HF_ENDPOINT."
        ) from error


def _endpoint() -> str:
    return constants.ENDPOINT.rstrip("/")
