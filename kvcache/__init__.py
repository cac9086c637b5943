"""Block accounting, the prefix index, chunk identity and the paged KV tensors. No I/O."""
