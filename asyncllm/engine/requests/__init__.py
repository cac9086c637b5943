"""A request from its checked input to its last output."""
