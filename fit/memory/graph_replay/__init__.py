"""Each card's compute buffer, from a replay of the engine's scheduler and allocator.

The buffer's size depends on where the allocator happens to leave holes, and so on the order of every tensor in the
graph. `builder` and `blocks` write that order down, `scheduler` deals it out to the devices, and `allocator` places it.
These files follow llama.cpp's graph builders by hand, so they get no new architectures: the engine counts those.
"""
