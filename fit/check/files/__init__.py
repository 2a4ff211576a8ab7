"""Reading a launch file without running it.

Each format has a reader that returns `Started`: the processes that the file would start. `follow` looks behind their
wrappers, containers and scripts until it reaches llama-server, and `launch_file` is the way in.
"""
