"""The store behind file:///dir.

`store.py` and `catalog.py` are what the event loop calls. The other modules block, and fail with an OSError.
"""
