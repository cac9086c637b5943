"""Answers held to a JSON Schema, a regex, a list of choices or a grammar."""
