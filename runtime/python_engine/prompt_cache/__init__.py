"""Conversations in RAM for the Python engine: a prompt resumes from the most that is already computed of it."""
