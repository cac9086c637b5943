"""Reads llama.cpp's GGUF files, which hold a model's settings, tokenizer and weights together."""
