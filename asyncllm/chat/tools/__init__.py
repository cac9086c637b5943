"""Tool calls and reasoning in chats: the models' formats, their parser, and the grammars that enforce them."""
