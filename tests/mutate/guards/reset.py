from tests.mutate.guard import Guard

DOUBTFUL = "tests/server/admin/test_cache.py::test_nothing_doubtful_is_taken_for_a_reset"

# fmt: off
GUARDS = [
    Guard("reset-unknown-field", "asyncllm/server/admin/cache.py", "for name in given:", "for name in ():", DOUBTFUL),
    Guard("reset-null-salt", "asyncllm/server/admin/cache.py", '("cache_salt",)', "()", DOUBTFUL),
    Guard("reset-unknown-parameter", "asyncllm/server/http/body.py", "if name not in allowed:", "if False:", DOUBTFUL),
    Guard("reset-form", "asyncllm/server/http/body.py", '"origin" in headers', "False", DOUBTFUL),
]
# fmt: on
