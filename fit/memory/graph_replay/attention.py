"""A block's flash attention: plain, grouped or latent (llama-graph.cpp, build_attn)."""

from fit.hardware.rig import HOST
from fit.memory.graph_replay.builder import Sketch, Value, view
from fit.memory.kv_cache import VALUE_ROTATION, cells, key_rotation
from fit.memory.weights import row_padding
from fit.units import F16, F32
from gguf_tools.model import Layer
from gguf_tools.types import type_named

_INDEX = 8


def attention(sketch: Sketch, layer: Layer, normed: Value) -> Value:
    return (_latent if layer.latent else _plain)(sketch, layer, normed)


def _plain(sketch: Sketch, layer: Layer, normed: Value) -> Value:
    settings = sketch.launch.settings
    key_turn = _rotation(sketch, settings.cache_k, key_rotation(layer))
    value_turn = _rotation(sketch, settings.cache_v, VALUE_ROTATION)

    def turned(value: Value, rotation: Value | None) -> Value:
        return sketch.use(rotation, value.size, view(value), rows=sketch.tokens * layer.heads) if rotation else value

    def placed(name: str, projected: Value, heads: int) -> Value:
        per_head = view(projected, sketch.rows(heads * layer.key_size))
        return turned(_rope(sketch, sketch.norm(f"{name}_norm", per_head)), key_turn)

    def make_keys() -> Value:
        return placed("attn_k", sketch.project("attn_k", normed), layer.kv_heads)

    projected = sketch.project("attn_q", normed)
    queries = placed("attn_q", projected, layer.heads)
    keys = make_keys() if any(one.window for one in sketch.model.layers) else None  # else the values come first
    values = turned(sketch.project("attn_v", normed), value_turn)
    result = turned(_attend(sketch, layer, queries, keys or make_keys(), values), value_turn)
    if projected.size > queries.size:  # its other half is a gate
        result = sketch.over(sketch.new(result.size, view(projected)), view(result))
    return sketch.project("attn_output", view(result))


def _rotation(sketch: Sketch, cache_type: str, side: int) -> Value | None:
    return Value(F32 * side * side, sketch.home, is_weight=True) if type_named(cache_type).quantized else None


def _latent(sketch: Sketch, layer: Layer, normed: Value) -> Value:
    positional = not any(one.state_bytes for one in sketch.model.layers)  # else the recurrent blocks keep the order

    def joined(latent: Value, source: Value, heads: int) -> Value:
        rotary = view(source, sketch.rows(heads * (layer.key_size - layer.value_size)))
        return sketch.new(sketch.rows(heads * layer.key_size), latent, _rope(sketch, rotary) if positional else rotary)

    if sketch.find("attn_q_a"):
        queries = sketch.project("attn_q_b", sketch.norm("attn_q_a_norm", sketch.project("attn_q_a", normed)))
    else:
        queries = sketch.project("attn_q", normed)
    queries = joined(sketch.project("attn_k_b", view(queries)), queries, layer.heads)
    packed = sketch.project("attn_kv_a_mqa", normed)
    keys = joined(sketch.norm("attn_kv_a_norm", view(packed, sketch.rows(layer.value_size))), packed, 1)
    result = sketch.project("attn_v_b", _attend(sketch, layer, queries, keys))
    return sketch.project("attn_output", view(sketch.new(result.size, view(result))))


def _rope(sketch: Sketch, value: Value) -> Value:
    axes = 4 if sketch.model.number("rope.dimension_sections") else 1
    return sketch.over(value, sketch.input("positions", sketch.rows(axes)))


def _attend(sketch: Sketch, layer: Layer, queries: Value, *written: Value) -> Value:
    """Write the keys and any values to the cache, and read all of it."""
    settings, window = sketch.launch.settings, layer.window
    for part, rows in enumerate(written):
        sketch.store(view(rows), sketch.input(("cells", part, window), _INDEX * sketch.tokens))
    length = cells(layer, settings)
    rows_held = length * settings.streams * layer.kv_heads
    keys = _cache(sketch, settings.cache_k, layer.key_size, layer.key_size, rows_held)
    stride = layer.key_size if layer.latent else layer.value_size
    values = _cache(sketch, settings.cache_v, layer.value_size, stride, rows_held)
    inputs = [view(queries), keys, values, sketch.input(("mask", window), length * sketch.tokens * F16)]
    if sinks := sketch.find("attn_sinks"):
        inputs.append(sketch.weight(sinks))
    quantized_in_ram = settings.cache_k != "f16" and HOST in sketch.launch.placement.slots
    if settings.unified_cache and not (layer.latent or quantized_in_ram):
        inputs.append(sketch.input(("row lists", window), length * settings.sequences * F32))
    # CUDA reads an F16 copy of any other cache type. MLA's keys serve as values too, unless the two are staged.
    converted = layer.key_size * (settings.cache_k != "f16")
    converted += layer.value_size * (settings.cache_v != "f16" and (not layer.latent or sketch.home == HOST))
    size = sketch.rows(layer.heads * layer.value_size)
    return view(sketch.new(size + converted * rows_held * F16, *inputs), size)


def _cache(sketch: Sketch, cache_type: str, width: int, stride: int, rows: int) -> Value:
    kind = type_named(cache_type)
    return Value(kind.row_bytes(stride) * (rows - 1) + kind.row_bytes(width) + row_padding(kind, width), sketch.home)
