"""How an object is named and laid out: with a checksum, encrypted, or as vLLM has it."""
