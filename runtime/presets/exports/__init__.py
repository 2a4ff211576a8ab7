"""The formats that can hold several models. Each has its own quoting, and refuses a word that it cannot hold."""
