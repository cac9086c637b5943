"""The steps with which `parser.py` reads calls: their markup, and each kind of arguments."""
