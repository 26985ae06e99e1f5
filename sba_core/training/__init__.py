"""The training loop and what it needs from a host."""
