"""The one speed model: how long a token takes. docs/speed.md explains it."""
