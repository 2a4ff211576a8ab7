"""The one memory model: what each device needs for a launch."""
