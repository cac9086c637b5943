"""One store for each URL scheme."""

# Every store moves a chunk in slices of this size, so that other tasks can run in between.
SLICE_BYTES = 1 << 20
