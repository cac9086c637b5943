"""Integers with a suffix, as vLLM takes them: 4k is 4,000, and 4K is 4,096."""

import re
from decimal import Decimal

SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")


def read_size(text: str | int) -> int:
    """Raises ValueError for what is neither such a size nor a plain integer."""
    if not (found := SIZE.fullmatch(str(text).strip())):
        return int(text)
    base: int = 1024 if found[2].isupper() else 1000
    return int(Decimal(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))
