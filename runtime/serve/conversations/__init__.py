"""Conversations that outlive a restart: a stop saves them to disk, and the next start restores them."""
