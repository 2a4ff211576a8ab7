"""Which of Llama's keywords a caller may add to a plan. Llama itself drops those that it does not know."""

import difflib
from collections.abc import Mapping

from fit.request import Request
from gguf_tools.errors import InputError

_FREE_NAMES = """
    seed verbose n_threads n_threads_batch chat_format chat_handler tokenizer last_n_tokens_size lora_scale no_perf
    spm_infill rope_scaling_type rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast
    yarn_beta_slow yarn_orig_ctx
"""
_FREE = _FREE_NAMES.split()
_FIXED_NAMES = """
    model_path n_batch split_mode vocab_only use_mmap use_mlock kv_overrides pooling_type attention_type embedding
    offload_kqv flash_attn op_offload swa_full lora_base numa draft_model
"""
# These change what memory is used. Each has the argument of `rigfit.plan` that stands for it, if there is one.
_PLANNED = {
    "n_ctx": "ctx",
    "n_ubatch": "ubatch",
    "type_k": "cache_type",
    "type_v": "cache_type",
    "logits_all": "logits_all",
    "lora_path": "loras",
    "main_gpu": "gpus",
    "tensor_split": "gpus",
    "n_gpu_layers": "gpus",
} | dict.fromkeys(_FIXED_NAMES.split(), "")


def check_keywords(keywords: Mapping[str, object], request: Request) -> None:
    for name, value in keywords.items():
        if name == "chat_handler" and hasattr(value, "clip_model_path"):
            raise InputError("That chat_handler loads a projector, for which the plan has no room. Use `rigfit serve`.")
        if name in _FREE or (name == "logits_all" and value == request.logits_all):
            continue
        if name in _PLANNED:
            instead = f"Give {_PLANNED[name]}= to rigfit.plan instead." if _PLANNED[name] else "Leave it out."
            raise InputError(f"{name} would change the memory that the plan was fitted for. {instead}")
        close = difflib.get_close_matches(name, _FREE, 1)
        hint = f"Did you mean {close[0]}?" if close else f"These may be added to a plan: {', '.join(_FREE)}."
        raise InputError(f"Llama has no argument {name}, and would ignore it. {hint}")
