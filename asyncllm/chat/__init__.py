"""Chats, apart from any API: a conversation goes in, and events come out.

An API translates its request into a `ChatInput` (input.py). `ChatPlanner` (planner.py) turns that into a prompt and
sampling parameters for the engine. An `AnswerParser` (tools/parser.py) then turns the engine's outputs into
the events of events.py, which the API writes in its own format.
"""
