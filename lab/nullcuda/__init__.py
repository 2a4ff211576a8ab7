"""Null CUDA: the host code of llama.cpp's CUDA backend, on a CUDA runtime that only counts memory."""
