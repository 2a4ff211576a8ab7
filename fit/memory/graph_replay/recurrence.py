"""A recurrent block's gated delta net (src/models/qwen35.cpp, kimi-linear.cpp and delta-net-base.cpp)."""

from fit.memory.graph_replay.builder import Sketch, Value, view
from fit.units import F32
from gguf_tools.model import Layer


def recurrence(sketch: Sketch, layer: Layer, normed: Value) -> Value:
    return (_qwen_delta if sketch.find("attn_qkv") else _kimi_delta)(sketch, layer, normed)


def _qwen_delta(sketch: Sketch, layer: Layer, normed: Value) -> Value:
    history_bytes, state_bytes = _state_sizes(sketch, layer)
    history = _recall(sketch, history_bytes)
    window = _extend(sketch, history, history.size, sketch.project("attn_qkv", normed))
    state = _recall(sketch, state_bytes)
    kernel = sketch.weight(sketch.require("ssm_conv1d"))
    convolved = sketch.over(sketch.use(kernel, window.size - history.size, window))
    inner = sketch.rows(sketch.model.number("ssm.inner_size"))

    def heads() -> Value:
        normalized = sketch.over(view(convolved, (convolved.size - inner) // 2))
        return view(sketch.new(inner, view(normalized))) if sketch.find("ssm_ba") else normalized  # Qwen3-Next repeats

    queries, keys = heads(), heads()
    decay = sketch.apply("ssm_a", sketch.apply("ssm_dt.bias", _per_head(sketch, "ssm_alpha", normed)))
    result = _recur(sketch, normed, inner, state, queries, keys, view(convolved), view(decay))
    result = sketch.norm("ssm_norm", result)
    gate = sketch.over(view(sketch.project("attn_gate", normed)))
    return sketch.project("ssm_out", view(sketch.over(result, gate)))


def _kimi_delta(sketch: Sketch, layer: Layer, normed: Value) -> Value:
    history_bytes, state_bytes = _state_sizes(sketch, layer)
    history = _recall(sketch, history_bytes)
    past = history.size // 3
    windows = [_extend(sketch, history, past, sketch.project(f"attn_{part}", normed)) for part in "qkv"]
    state = _recall(sketch, state_bytes)
    parts = []
    for part, window in zip("qkv", windows, strict=True):
        convolved = sketch.new(window.size - past, window, sketch.reshaped(f"ssm_conv1d_{part}"))
        activated = view(sketch.over(view(convolved)))
        parts.append(activated if part == "v" else sketch.over(activated))
    decay = sketch.apply("ssm_dt.bias", sketch.project("ssm_f_b", sketch.project("ssm_f_a", normed)))
    result = _recur(sketch, normed, decay.size, state, *parts, view(sketch.over(view(decay), sketch.reshaped("ssm_a"))))
    result = sketch.norm("ssm_norm", view(sketch.new(result.size, result)))
    gate = sketch.over(view(sketch.project("ssm_g_b", sketch.project("ssm_g_a", view(normed)))))
    return sketch.project("attn_output", sketch.new(result.size, sketch.over(result, gate)))


def _per_head(sketch: Sketch, name: str, normed: Value) -> Value:
    return view(sketch.project(name if sketch.find(name) else "ssm_ba", normed))  # Qwen3-Next has the two in one


def _state_sizes(sketch: Sketch, layer: Layer) -> tuple[int, int]:
    """Return the bytes of the convolution's last inputs, and of the recurrence's state, for one sequence."""
    kernels = filter(None, map(sketch.find, ("ssm_conv1d", "ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v")))
    history = sum(F32 * (kernel.elements - kernel.elements // kernel.shape[0]) for kernel in kernels)
    return history, layer.state_bytes - history


def _recall(sketch: Sketch, size: int) -> Value:
    size *= sketch.launch.settings.sequences
    sketch.new(0, on=sketch.home)  # a new sequence's state is zeroed where it lives
    recalled = sketch.new(size, Value(size, sketch.home), sketch.input("sequences", 1))
    sketch.store(view(recalled, 0))
    return recalled


def _extend(sketch: Sketch, history: Value, past: int, projected: Value) -> Value:
    span = history.size - (history.size - past) // sketch.launch.settings.sequences  # to the last sequence's part
    window = sketch.new(past + projected.size, view(history, span), view(projected))
    sketch.store(view(window))
    return window


def _recur(sketch: Sketch, normed: Value, size: int, state: Value, *inputs: Value) -> Value:
    """One tensor holds the result and the new state."""
    rate = sketch.over(_per_head(sketch, "ssm_beta", normed))
    both = sketch.new(size + state.size, *inputs, rate, view(state))
    sketch.store(view(both))
    return view(both, size)
