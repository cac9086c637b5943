"""Bounds the JSON in a chat, which a template can blow up: indented, a deep array takes hundreds of bytes an item."""

from asyncllm.types.errors import VLLMValidationError

MAX_NESTED_VALUES = 2**21  # a value counts once for each array or object that it is in
MAX_ARGUMENT_MARKS = 2**18


class JsonLimit:
    """For one chat's tools, documents and earlier calls together."""

    def __init__(self) -> None:
        self._values_left = MAX_NESTED_VALUES
        self._marks_left = MAX_ARGUMENT_MARKS

    def count_text(self, text: str) -> None:
        """Before it is parsed. Arguments come inside a string, where the limits on a body's shape don't see them."""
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
