"""Hyper-parameters that no build of llama.cpp can run (load_hparams, in src/llama-model.cpp)."""

from gguf_tools.model import Layer, Model, Role

_QUERIES = frozenset(("attn_q", "attn_qkv", "attn_q_a"))
_KEYS = frozenset(("attn_k", "attn_qkv", "attn_kv", "attn_kv_a_mqa"))


def contradiction(model: Model) -> str | None:
    """Return what is impossible about the model, as a clause that begins with "it", or None."""
    return _in_counts(model) or _in_experts(model) or _in_attention(model)


def _in_counts(model: Model) -> str | None:
    for key in ("context_length", "embedding_length"):
        if not model.number(key):
            return f"it has no {model.architecture[:100]}.{key}, which llama.cpp needs"
    blocks = model.number("block_count")
    for key in ("nextn_predict_layers", "attention.shared_kv_layers"):
        if model.number(key) > blocks:
            return f"it has {blocks} blocks, and yet {model.number(key)} as its {key}"
    for tensor in model.tensors:
        if tensor.layer is not None and tensor.layer >= blocks:
            return f"it has {blocks} blocks, and yet a tensor {tensor.name}"
    return None


def _in_experts(model: Model) -> str | None:
    total = model.expert_count
    used = model.experts_used
    # Some dense models count their one feed-forward block as an expert.
    if used > max(total, 1) or (total > 1 and not used):
        return f"it uses {used} of its {total} experts for each token"
    if not total and any(tensor.role is Role.EXPERT for tensor in model.tensors):
        return "it has the tensors of experts, and no expert_count"
    groups = model.number("expert_group_count")
    groups_used = model.number("expert_group_used_count")
    if groups > 1 and (total % groups or groups_used > groups):
        return f"it puts {total} experts in {groups} groups, and uses {groups_used} of those"
    return None


def _in_attention(model: Model) -> str | None:
    stems: dict[int, set[str]] = {}
    for tensor in model.tensors:
        if tensor.layer is not None and tensor.role is Role.ATTENTION:
            stems.setdefault(tensor.layer, set()).add(tensor.name.split(".")[2])
    for index, layer in enumerate(model.layers):
        present = stems.get(index, set())
        attends = present & _QUERIES and not layer.state_bytes and not layer.nextn
        if attends and (fault := _in_heads(layer, has_keys=bool(present & _KEYS))):
            return f"it gives block {index} {fault}"
    return None


def _in_heads(layer: Layer, *, has_keys: bool) -> str | None:
    if not layer.heads:
        return "0 attention heads"
    if not layer.kv_heads:
        return "0 KV heads" if has_keys else None
    if layer.heads % layer.kv_heads:
        return f"{layer.heads} attention heads, which its {layer.kv_heads} KV heads do not divide"
    if not layer.key_size or not layer.value_size:
        return "attention heads of size 0"
    return None
