"""The guards of every area."""

from tests.mutate.guards import config, connectors, engine, models, ops, reset, retention, server, text

GUARDS = [
    guard for area in (config, connectors, engine, models, ops, reset, retention, server, text) for guard in area.GUARDS
]
