"""Null CUDA: the host code of llama.cpp's CUDA backend, on a CUDA runtime that only counts memory.

It is compiled without nvcc. It shows every buffer and its growth under work, the scratch pool on each generation of
card, pinned RAM, the ops and types that a card refuses, the engine's assertions, and launch shapes that a card would
reject.

It cannot show the driver's own memory (kernels, CUDA graphs and page tables), speed or any result, what only a kernel
knows, other backends, Windows, or builds with NCCL. Nor are a router's choices real: one expert gets every token, which
is the worst case for the pool.
"""
