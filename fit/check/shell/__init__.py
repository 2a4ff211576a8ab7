"""Reading a launch script without running it."""
