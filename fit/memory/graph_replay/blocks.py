"""The whole graph for one ubatch, and the second half of each block (llama-graph.cpp, build_ffn and build_moe_ffn)."""

from fit.hardware.rig import HOST
from fit.memory.graph_replay.attention import attention
from fit.memory.graph_replay.builder import Sketch, Value, view
from fit.memory.graph_replay.recurrence import recurrence


def sketch_model(sketch: Sketch, outputs: int) -> None:
    model = sketch.model
    embedded = _embed(sketch)
    deep = model.number("n_deepstack_layers")  # blocks to which an image's embeddings add a row of their own
    stream = view(embedded, sketch.rows(model.embedding_length)) if deep else embedded
    layers = [layer for layer in model.layers if not layer.predicts_next]
    for sketch.block, layer in enumerate(layers):
        mixed = (recurrence if layer.state_bytes else attention)(sketch, layer, sketch.norm("attn_norm", stream))
        if sketch.block == len(layers) - 1:
            mixed, stream = _keep_outputs(sketch, outputs, mixed, stream)
        if sketch.find("ffn_norm"):
            stream = sketch.over(sketch.norm("post_attention_norm", mixed), stream)
            normed = sketch.norm("ffn_norm", stream)
        else:
            stream = sketch.over(mixed, stream)
            normed = sketch.norm("post_attention_norm", stream)
        stream = sketch.over(sketch.norm("post_ffw_norm", _feed_forward(sketch, normed)), stream)
        if sketch.block < deep:
            stream = sketch.over(stream, view(embedded))
    final = sketch.norm("output_norm.weight", stream)
    matrix = model.tied_copy if model.tied_output else sketch.require("output.weight")
    sketch.use(sketch.weight(matrix), sketch.rows(model.vocab_size), final)


def _embed(sketch: Sketch) -> Value:
    """A batch may mix tokens with ready-made embeddings. That branch's result is not read, and so never freed."""
    model = sketch.model
    size = sketch.rows(model.embedding_length)
    embedded, looked_up = (sketch.new(size, on=HOST) for _ in range(2))
    if deep := model.number("n_deepstack_layers"):
        size *= 1 + deep
        embedded, looked_up = sketch.new(size, embedded), sketch.new(size, looked_up)
    mixed = sketch.new(size, sketch.input("embeddings", size))
    sketch.new(0, looked_up, sketch.input("slots", sketch.rows(2)), mixed)
    sketch.kept.append(mixed)
    if model.architecture == "gemma3":
        return sketch.over(embedded, sketch.input("scales", sketch.rows(1)))
    return embedded


def _keep_outputs(sketch: Sketch, outputs: int, *values: Value) -> list[Value]:
    """From here on the graph has only the tokens whose logits are wanted."""
    sketch.tokens = min(sketch.tokens, outputs)
    size = sketch.rows(sketch.model.embedding_length)
    return [sketch.new(size, value, sketch.input("outputs", sketch.rows(1))) for value in values]


def _feed_forward(sketch: Sketch, normed: Value) -> Value:
    if not sketch.find("ffn_gate_inp"):
        return _gated(sketch, "", normed)
    picks, weights = _route(sketch, normed)
    results = sketch.over(_gated(sketch, "_exps", view(normed), picks), weights)
    total = sketch.new(normed.size, view(results))
    if not sketch.find("ffn_down_shexp"):
        return total
    shared = _gated(sketch, "_shexp", normed)
    if sketch.find("ffn_gate_inp_shexp"):
        shared = sketch.over(shared, sketch.project("ffn_gate_inp_shexp", normed))
    return sketch.over(total, shared)


def _route(sketch: Sketch, normed: Value) -> tuple[Value, Value]:
    """Return the picked experts, and their weights."""
    model = sketch.model
    scores = sketch.project("ffn_gate_inp", normed)
    ranked = sketch.apply("exp_probs_b.bias", scores)
    if model.number("expert_group_count") > 1:  # the scores of all but the best groups are masked, in a copy
        ranked = view(sketch.new(ranked.size, view(ranked)))
    picks = view(sketch.new(scores.size, ranked))
    weights = view(sketch.new(sketch.rows(model.experts_used), view(scores), picks))
    weights = view(sketch.over(weights, sketch.new(sketch.rows(1), weights)))
    scaled = model.metadata.get(f"{model.architecture}.expert_weights_scale", 1) not in (0, 1)
    return picks, sketch.over(weights) if scaled else weights


def _gated(sketch: Sketch, suffix: str, normed: Value, *picks: Value) -> Value:
    if sketch.find(f"ffn_gate_up{suffix}"):
        both = sketch.project(f"ffn_gate_up{suffix}", normed, *picks)
        product = sketch.new(both.size // 2, view(both))
    else:
        gate, up = (sketch.project(f"ffn_{name}{suffix}", normed, *picks) for name in ("gate", "up"))
        product = sketch.new(up.size, gate, up)
    return sketch.project(f"ffn_down{suffix}", product, *picks)
