"""The search for the fastest placement. docs/how-it-works.md explains it."""
