"""The engine's own memory count, on virtual cards, in a worker process.

`client` is the planner's side. The other modules run in the worker and import only the standard library.
"""
