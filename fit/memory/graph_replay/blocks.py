"""The whole graph for one ubatch, and the second half of each block (llama-graph.cpp, build_ffn and build_moe_ffn)."""

from fit.hardware.rig import HOST
from fit.memory.graph_replay.attention import attention
from fit.memory.graph_replay.builder import GraphBuilder, Node, view
from fit.memory.graph_replay.recurrence import recurrence


def build_graph(graph: GraphBuilder, outputs: int) -> None:
    model = graph.model
    embedded = _embed(graph)
    deep = model.number("n_deepstack_layers")  # blocks to which an image's embeddings add a row of their own
    stream = view(embedded, graph.rows(model.embedding_length)) if deep else embedded
    layers = [layer for layer in model.layers if not layer.nextn]
    for graph.block, layer in enumerate(layers):
        mixed = (recurrence if layer.state_bytes else attention)(graph, layer, graph.norm("attn_norm", stream))
        if graph.block == len(layers) - 1:
            mixed, stream = _keep_outputs(graph, outputs, mixed, stream)
        if graph.find("ffn_norm"):
            stream = graph.over(graph.norm("post_attention_norm", mixed), stream)
            normed = graph.norm("ffn_norm", stream)
        else:
            stream = graph.over(mixed, stream)
            normed = graph.norm("post_attention_norm", stream)
        stream = graph.over(graph.norm("post_ffw_norm", _feed_forward(graph, normed)), stream)
        if graph.block < deep:
            stream = graph.over(stream, view(embedded))
    final = graph.norm("output_norm.weight", stream)
    matrix = model.tied_copy if model.tied_output else graph.require("output.weight")
    graph.use(graph.weight(matrix), graph.rows(model.vocab_size), final)


def _embed(graph: GraphBuilder) -> Node:
    """A batch may mix tokens with ready-made embeddings. That branch's result is not read, and so never freed."""
    model = graph.model
    size = graph.rows(model.embedding_length)
    embedded, looked_up = (graph.new(size, on=HOST) for _ in range(2))
    if deep := model.number("n_deepstack_layers"):
        size *= 1 + deep
        embedded, looked_up = graph.new(size, embedded), graph.new(size, looked_up)
    mixed = graph.new(size, graph.input("embeddings", size))
    graph.new(0, looked_up, graph.input("slots", graph.rows(2)), mixed)
    graph.kept.append(mixed)
    if model.architecture == "gemma3":
        return graph.over(embedded, graph.input("scales", graph.rows(1)))
    return embedded


def _keep_outputs(graph: GraphBuilder, outputs: int, *values: Node) -> list[Node]:
    """From here on the graph has only the tokens whose logits are wanted."""
    graph.tokens = min(graph.tokens, outputs)
    size = graph.rows(graph.model.embedding_length)
    return [graph.new(size, value, graph.input("outputs", graph.rows(1))) for value in values]


def _feed_forward(graph: GraphBuilder, normed: Node) -> Node:
    if not graph.find("ffn_gate_inp"):
        return _gated(graph, "", normed)
    picks, weights = _route(graph, normed)
    results = graph.over(_gated(graph, "_exps", view(normed), picks), weights)
    total = graph.new(normed.size, view(results))
    if not graph.find("ffn_down_shexp"):
        return total
    shared = _gated(graph, "_shexp", normed)
    if graph.find("ffn_gate_inp_shexp"):
        shared = graph.over(shared, graph.project("ffn_gate_inp_shexp", normed))
    return graph.over(total, shared)


def _route(graph: GraphBuilder, normed: Node) -> tuple[Node, Node]:
    """Return the picked experts, and their weights."""
    model = graph.model
    scores = graph.project("ffn_gate_inp", normed)
    ranked = graph.apply("exp_probs_b.bias", scores)
    if model.number("expert_group_count") > 1:  # the scores of all but the best groups are masked, in a copy
        ranked = view(graph.new(ranked.size, view(ranked)))
    picks = view(graph.new(scores.size, ranked))
    weights = view(graph.new(graph.rows(model.experts_used), view(scores), picks))
    weights = view(graph.over(weights, graph.new(graph.rows(1), weights)))
    scaled = model.metadata.get(f"{model.architecture}.expert_weights_scale", 1) not in (0, 1)
    return picks, graph.over(weights) if scaled else weights


def _gated(graph: GraphBuilder, suffix: str, normed: Node, *picks: Node) -> Node:
    if graph.find(f"ffn_gate_up{suffix}"):
        both = graph.project(f"ffn_gate_up{suffix}", normed, *picks)
        product = graph.new(both.size // 2, view(both))
    else:
        gate, up = (graph.project(f"ffn_{name}{suffix}", normed, *picks) for name in ("gate", "up"))
        product = graph.new(up.size, gate, up)
    return graph.project(f"ffn_down{suffix}", product, *picks)
