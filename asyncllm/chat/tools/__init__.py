"""Tool calls and reasoning in chats.

`formats.py` describes each model family's markup. Three things follow from a description: `writer.py` writes calls,
`parser.py` (with `reading/`) reads an answer, and `grammar.py` (with `rules/`) enforces one. `chat_format.py` finds
which description fits a model.
"""
