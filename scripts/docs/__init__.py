"""The generated parts of the manual. scripts/write_docs.py writes them."""
