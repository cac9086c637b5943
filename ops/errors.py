"""The error that a back end raises for a model, device or setting that it can't serve."""


class UnsupportedError(ValueError):
    """This device or back end can't do what was asked. The message names the remedy."""
