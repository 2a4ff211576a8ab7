"""The llama.cpp builds on this machine: finding them, asking them, and having them count."""
