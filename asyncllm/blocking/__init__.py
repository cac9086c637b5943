"""The engine for callers that have no event loop, or can't lend theirs: scripts, notebooks and threads."""
