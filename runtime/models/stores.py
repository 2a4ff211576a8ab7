"""Where Hugging Face, llama.cpp, Ollama and LM Studio keep their models. rigfit writes only to the first.

- Hugging Face: HF_HUB_CACHE, HF_HOME or ~/.cache/huggingface.
- llama.cpp: LLAMA_CACHE, or llama.cpp in your cache folder.
- Ollama: OLLAMA_MODELS, or ~/.ollama/models and the folders of Ollama's service.
- LM Studio: ~/.lmstudio/models, ~/.cache/lm-studio/models, and the folder in its settings.
- rigfit: downloads/ in its cache folder.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from runtime.paths import cache_folder

# Of Ollama as a service: from its install script, from distributions' packages, and from the snap.
_OLLAMA_SERVICE_FOLDERS = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/lib/ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/snap/ollama/common/models",
)


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def llama_cpp_cache() -> Path:
    """Return fs_get_cache_directory of common/common.cpp.

    Builds of today lay LLAMA_CACHE out as the hub's cache. Older ones keep OWNER_REPO_FILE.gguf directly in it.
    """
    return _named_by("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)


def downloads_folder() -> Path:
    """Return where rigfit puts what comes from a plain address."""
    return cache_folder().absolute() / "downloads"


def ollama_folders() -> list[Path]:
    if chosen := _named_by("OLLAMA_MODELS"):
        return [chosen]
    return [Path.home() / ".ollama" / "models", *map(Path, _OLLAMA_SERVICE_FOLDERS)]


def lm_studio_folders() -> list[Path]:
    """Return the folders that hold OWNER/REPO/FILE.gguf: the usual ones, and any that its settings name."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        if moved := (Path.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig").strip():
            homes.append(Path(moved))
    folders = [home / "models" for home in homes]
    for home in homes:
        with suppress(OSError, ValueError, LookupError, TypeError, RuntimeError):
            if chosen := json.loads((home / "settings.json").read_bytes())["downloadsFolder"]:
                folders.append(Path(chosen).expanduser())
    return list(dict.fromkeys(folders))


def snapshots(repo_folder: Path) -> list[Path]:
    """Return the folder of each commit of a cached repository, that of `main` first and then the newest."""
    main = ""
    with suppress(OSError, ValueError):
        main = (repo_folder / "refs" / "main").read_text(encoding="ascii").strip()
    with suppress(OSError):
        commits = (repo_folder / "snapshots").iterdir()
        return sorted(commits, key=lambda commit: (commit.name != main, -commit.lstat().st_mtime))
    return []


def _named_by(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(os.path.expanduser(value)).absolute() if value else None  # noqa: PTH111 (Path's raises for ~nobody)
