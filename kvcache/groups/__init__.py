"""Cache groups: sets of layers that keep the same tokens, and so share a block table."""
