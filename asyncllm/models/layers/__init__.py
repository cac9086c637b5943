"""The parts that a layer is made of. `parts.py` says what a part must provide."""
