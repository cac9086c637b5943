"""From a checkpoint on disk to a forward pass over `ops`."""
