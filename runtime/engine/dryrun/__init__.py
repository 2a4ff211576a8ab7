"""The engine's own memory count, on virtual cards, in a worker process.

`client` is the planner's side. The other modules run in the worker and import only the standard library.

The cards size and schedule as CUDA does: padding, the F16 copy of a quantized cache, pinned host memory, prompts
offloaded to the first card, pipeline copies, and the head sizes that have flash attention.
"""
