"""The guards of every area."""

from tests.mutate.guards import (
    apis,
    catalog,
    config,
    connectors,
    engine,
    lmcache,
    models,
    ops,
    page,
    reset,
    retention,
    server,
    text,
)

AREAS = (apis, catalog, config, connectors, engine, lmcache, models, ops, page, reset, retention, server, text)
GUARDS = [guard for area in AREAS for guard in area.GUARDS]
