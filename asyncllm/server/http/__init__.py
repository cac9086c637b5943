"""What all APIs share: reading bodies, keys, limits, errors, and running a generation as a response."""
