"""Reads a model's config, loads its weights into a back end, and defines its forward pass as calls of `ops`."""
