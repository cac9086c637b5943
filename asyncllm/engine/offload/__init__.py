"""Saves KV to the stores, and loads it back while the steps go on."""
