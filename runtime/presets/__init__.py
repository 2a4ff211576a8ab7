"""Presets: a plan kept as TOML, and launched the same way every time."""
