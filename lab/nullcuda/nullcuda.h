// What the parts of null CUDA share. None of it is safe to use from two threads at once.
#pragma once
#include <cstddef>

// Fills in what a copy from a card would have brought to the host (backend.cpp).
void nullcuda_invent(void *host, const void *device, size_t size);
