"""Checking a hand-written command or launch file against the real files and cards, and planning a better one."""
