"""The C++ back end: exact, threaded, and replayed as one native call a step."""
