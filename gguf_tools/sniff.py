"""Files that people take for a GGUF, recognized by their first bytes."""

import re

from gguf_tools.errors import InputError

CONVERT = "Download a GGUF quant of the model, or convert it with llama.cpp's convert_hf_to_gguf.py."
_AGAIN = "Download it again from the file's own link, logged in if the repository is gated."

_SIGNATURES = (
    (rb"\Z", "is empty", "The download failed or has not begun: download it again."),
    (rb"(G|GG|GGU)\Z", "is cut off inside its header", "The download is incomplete: resume it."),
    (
        rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)",
        "is a Git LFS pointer, not the model itself",
        "Run `git lfs pull` in its repository, or use hf:owner/repo:quant.",
    ),
    (
        rb"lmgg|fmgg|tjgg|algg|ggml|ggmf|ggjt|ggla",
        "is in the old GGML format, which llama.cpp no longer loads",
        "Download a GGUF of the model, or convert it with llama.cpp's convert_llama_ggml_to_gguf.py.",
    ),
    (rb'.{4}\0\0\0\0\{\s*["}]', "is a safetensors file, not a GGUF", CONVERT),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|meta|title|h1)", "is an HTML page, not a GGUF", _AGAIN),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|Error)", "is an XML error page, not a GGUF", _AGAIN),
    (rb"PK\x03\x04.{22}.{4}[^/]*/(data\.pkl|\.format)|\x80[\x02-\x05]", "is a PyTorch checkpoint, not a GGUF", CONVERT),
    (
        rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!",
        "is a compressed archive, not a GGUF",
        "Unpack it, and give the .gguf file inside.",
    ),
    (rb"\x7fELF|MZ", "is a program, not a GGUF", "Give the model's .gguf file. Unzip a llamafile to get at it."),
    (rb"\0{24}", "begins with zeros, not a GGUF header", "If it is still downloading, wait; else download it again."),
    (rb'\s*\{\s*"', "is JSON text, not a GGUF", "Give the model's .gguf file. If this is one, its download failed."),
    (
        rb"[\t\r\n -~]{8}",
        "is a text file, not a GGUF",
        "Give the model's .gguf file. If this is one, its download failed.",
    ),
)


def not_gguf(name: str, start: bytes) -> InputError:
    for pattern, what, fix in _SIGNATURES:
        if re.match(pattern, start, re.DOTALL):
            return InputError(f"{name} {what}. {fix}")
    return InputError(
        f"{name} is not a GGUF file: it begins with {start[:4]!r}. Give the model's .gguf file. "
        "If it is a later part of a file that was cut into pieces, join them with `cat` first."
    )
