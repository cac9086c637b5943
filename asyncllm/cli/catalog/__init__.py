"""`asyncllm cache ls` and `asyncllm cache rm`: what a store holds, and deleting from it."""
