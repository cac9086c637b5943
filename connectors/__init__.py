"""Keeps KV chunks outside the engine.

`store` is the protocol that a store implements, `registry` maps a URL to one, and `contract` tests one. `stores` has
those that we ship. `chunk` and `formats` say how a chunk is named and laid out. `tiers` guards the engine's calls.
"""
