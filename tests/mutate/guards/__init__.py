"""The guards of every area."""

<<<<<<< HEAD
from tests.mutate.guards import catalog, config, connectors, engine, models, ops, server, text

AREAS = (catalog, config, connectors, engine, models, ops, server, text)
GUARDS = [guard for area in AREAS for guard in area.GUARDS]
=======
from tests.mutate.guards import config, connectors, engine, models, ops, reset, server, text

GUARDS = [guard for area in (config, connectors, engine, models, ops, reset, server, text) for guard in area.GUARDS]
>>>>>>> main
