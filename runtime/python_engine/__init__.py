"""All that adapts llama-cpp-python: loading, chat, its server and the prompt cache."""
