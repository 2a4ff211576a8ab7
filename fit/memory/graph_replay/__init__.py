"""Each card's compute buffer, from an outline of the engine's graph.

The buffer's size depends on where the allocator happens to leave holes, and so on the order of every tensor in the
graph. `graph` and `blocks` write that order down, `schedule` deals it out to the devices, and `heap` replays it.
"""
