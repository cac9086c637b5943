from tests.mutate.guard import Guard

TIER = "connectors/tiers/tier.py"
ENDS = "tests/connectors/tiers/test_loop_end.py::"

# fmt: off
GUARDS = [
    Guard("loop-end-unstarted-writer", TIER, "writing.send(None)", "pass",
          ENDS + "test_a_writer_is_cancelled_before_its_first_step"),
    Guard("loop-end-late-writer", TIER, "writers, self._state = self._cancel_writer(), None", "writers = []",
          ENDS + "test_a_store_is_opened_after_the_tasks_were_cancelled"),
    Guard("loop-end-last-moments", TIER, "and self._loop_end.has_come", "and False",
          ENDS + "test_no_store_is_opened_in_the_last_moments_but_the_next_loop_has_one"),
    Guard("loop-end-close-cut-short", "connectors/tiers/lazy_store.py", "except asyncio.CancelledError:", "except ():",
          ENDS + "test_the_loop_ends_while_a_store_is_closing"),
    Guard("loop-end-collected", "connectors/stores/disk/threads.py", "finalize(self, self._pool.close)",
          "finalize(self, int)",
          ENDS + "test_a_folder_store_that_was_never_closed_ends_its_threads_when_it_is_collected"),
    Guard("loop-end-watched", "asyncllm/engine/loop.py", "in self.on_attach:", "in ():",
          "tests/engine/test_life_cycle.py::test_steps_that_finish_while_the_loop_ends_leave_no_store_open"),
]
