"""The guards of every area."""

from tests.mutate.guards import config, connectors, engine, lmcache, models, ops, server, text

GUARDS = [guard for area in (config, connectors, engine, lmcache, models, ops, server, text) for guard in area.GUARDS]
