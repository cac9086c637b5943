"""The guards of every area: each module here lists its own."""

from importlib import import_module
from pkgutil import iter_modules

GUARDS = [guard for area in iter_modules(__path__) for guard in import_module(f"{__name__}.{area.name}").GUARDS]
