"""Stores for KV chunks, one a URL scheme, and the offloader that moves chunks between them and blocks."""
