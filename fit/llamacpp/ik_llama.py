"""Commands for ik_llama.cpp: how they show themselves, and what mainline's count can take from them."""

import re
from collections.abc import Sequence
from itertools import pairwise

from fit.codes import Code
from fit.engine import IK_LLAMA
from fit.findings import Finding, warning
from fit.llamacpp.options import from_arguments

# Its flags that mainline lacks (common/common.cpp at 8337e4cd).
# fmt: off
_OWN_FLAGS = frozenset({
    "-mla", "--mla-use", "-amb", "--attention-max-batch", "-fmoe", "--fused-moe", "-no-fmoe", "--no-fused-moe",
    "-rtr", "--run-time-repack", "-ser", "--smart-expert-reduction", "-ger", "--grouped-expert-routing", "-mqkv",
    "--merge-qkv", "-muge", "--merge-up-gate-experts", "-khad", "--k-cache-hadamard", "-vhad", "--v-cache-hadamard",
    "-thp", "--transparent-huge-pages", "-sas", "--scheduler-async", "-smgs", "--split-mode-graph-scheduling", "-grt",
    "--graph-reduce-type", "-gr", "--graph-reuse", "--max-gpu", "-cuda", "--cuda-params", "-op", "--offload-policy",
    "-ooae", "-no-ooae", "-no-fug", "--fit-margin", "--gpu-fit-margin", "--defer-experts", "--prefetch-experts",
    "-ctk-first", "-ctk-last", "-ctv-first", "-ctv-last",
})
# fmt: on
_OWN_SPLITS = ("graph", "attn")
_SPLIT_FLAGS = ("-sm", "--split-mode")


def is_for_ik(program: str, args: Sequence[str]) -> bool:
    if re.search("ik[_-]llama", program, re.IGNORECASE) or _OWN_FLAGS & set(args):
        return True
    return any(flag in _SPLIT_FLAGS and value in _OWN_SPLITS for flag, value in pairwise(args))


def as_mainline(args: Sequence[str]) -> tuple[list[str], Finding]:
    """Return the arguments that mainline shares, with the fork's defaults, and one finding about the rest."""
    shared = ["--parallel", "1", "--fit", "off"]
    left_out = ["--fit"] if "--fit" in args else []  # it takes no value there
    for given in from_arguments([word for word in args if word != "--fit"]):
        if given.name == "--split-mode" and given.value in _OWN_SPLITS:
            left_out.append(f"{given.spelling} {given.value}")
        elif given.option:
            shared += given.words
        elif given.spelling.startswith("-"):
            left_out.append(given.spelling[:40])
    message = (
        f"This command is for {IK_LLAMA}, a fork that rigfit cannot count. The weights and the cache are counted as "
        "mainline llama.cpp would place them by layer. The fork's compute buffers, its -ts and its speed differ."
    )
    if left_out:
        message += f" Not counted: {', '.join(dict.fromkeys(left_out))}."
    return shared, warning(Code.FORK, message, "Add --dry-run to the command, and the fork prints its own count.")
