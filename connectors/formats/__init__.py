"""How a chunk is named and laid out: our own way, and vLLM's."""
