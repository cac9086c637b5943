"""The error that a back end raises to refuse a request."""


class UnsupportedError(ValueError):
    """This device or back end can't do what was asked. The message names the remedy."""
