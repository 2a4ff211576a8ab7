"""What is particular to llama.cpp: what a build can do, its limits, its settings and its arguments."""
