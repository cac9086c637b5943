"""Each module here has a dict `CASES` of `harness.Case` by name, and `test_families.py` runs them all."""

from importlib import import_module
from pkgutil import iter_modules

_NAMED = [named for one in iter_modules(__path__) for named in import_module(f"{__name__}.{one.name}").CASES.items()]
CASES = dict(_NAMED)
assert len(CASES) == len(_NAMED), "two cases have the same name"
