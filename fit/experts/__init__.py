"""Experts in RAM: the expert cache, and the ways to run them."""
