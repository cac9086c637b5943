"""Limits the JSON in a chat. Templates may indent it, and each item of a deep array then takes hundreds of bytes."""

from asyncllm.types.errors import VLLMValidationError

MAX_NESTED_VALUES = 2**21  # a value counts once for each array or object that it is in
MAX_ARGUMENT_MARKS = 2**18


class JsonLimit:
    """One allowance that a chat's tools, documents and earlier calls share."""

    def __init__(self) -> None:
        self._values_left = MAX_NESTED_VALUES
        self._marks_left = MAX_ARGUMENT_MARKS

    def count_text(self, text: str) -> None:
        """Counts a call's arguments before they are parsed. They come in a string, so a body's limits miss them."""
        self._marks_left -= sum(map(text.count, ",[{"))
        if self._marks_left < 0:
            problem = f"over {MAX_ARGUMENT_MARKS} commas, brackets and braces"
            raise VLLMValidationError(f"The arguments of earlier calls have {problem}", parameter="messages")

    def count(self, name: str, value: object, depth: int = 1) -> None:
        if isinstance(value, dict | list):
            self._values_left -= depth * len(value)
            if self._values_left < 0:
                problem = f"over {MAX_NESTED_VALUES} values, with each counted once for every level that it is nested"
                raise VLLMValidationError(f"Tools, documents and earlier calls have {problem}", parameter=name)
            for item in value.values() if isinstance(value, dict) else value:
                self.count(name, item, depth + 1)
