"""The Lark rules from which `grammar.py` builds an answer's grammar."""
