from tests.library.conftest import _first_event_loop

__all__ = ["_first_event_loop"]
