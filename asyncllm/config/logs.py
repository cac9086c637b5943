"""Sets up logging for the commands and the replicas. The library leaves logging alone."""

import logging


def start_logging(level: int) -> None:
    """Shows our own messages from `level` up, and other libraries' messages from warnings up."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("asyncllm").setLevel(level)
