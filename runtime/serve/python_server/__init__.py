"""An OpenAI-compatible server on llama-cpp-python, which answers as llama-server does.

llama-cpp-python's own hands a request to the engine unchecked, and the engine aborts on much that a client may send.
"""
