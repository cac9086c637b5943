from tests.mutate.guard import Guard

OFFLOAD = "tests/engine/offload/test_offload.py::"
KEY = OFFLOAD + "test_a_key_covers_all_that_shapes_the_kv_and_nothing_else"
CHUNK = "tests/connectors/test_chunk.py::"
BOUNDS = "tests/engine/offload/test_store_bounds.py::"

# fmt: off
GUARDS = [
    Guard("mock-handoff", "mocks/listener.py", "with self._handoff:", "if True:",
          "tests/mocks/test_listener.py::test_two_stoppers_held_inside_the_handoff_have_one_owner"),
    Guard("key-salt-stored", "connectors/formats/sealed.py", "scoped_salt(cache_salt, adapter_digest)",
          "scoped_salt(None, adapter_digest)", KEY),
    Guard("key-dtype", "connectors/chunk.py", "{spec.dtype} ", "",
          CHUNK + "test_a_chunk_of_another_spec_with_the_same_size_fails"),
    Guard("checksum-payload", "connectors/chunk.py", "checksum.update(payload)", "pass",
          OFFLOAD + "test_a_chunk_that_was_stored_corrupt_is_repaired"),
    Guard("checksum-key", "connectors/chunk.py", "len(key)) + key", "len(key))",
          CHUNK + "test_a_chunk_under_another_key_fails"),
    Guard("store-hung-exit", "connectors/stores/daemon_pool.py", "daemon=True", "daemon=False",
          BOUNDS + "test_sigterm_ends_a_server_whose_folder_hangs"),
    Guard("store-loop-ends", "connectors/tiers/tier.py", "await self._upkeep.finish(store, FLUSH_SECONDS)", "pass",
          BOUNDS + "test_queued_chunks_are_written_when_the_loop_ends"),
    Guard("store-stuck", "connectors/tiers/tier.py", " and self._is_stuck(self._state)", " and False",
          BOUNDS + "test_a_tier_recovers_from_what_an_interrupt_can_lose"),
    Guard("store-evicts-in-vain", "connectors/stores/disk/writer.py", " and time.monotonic() >= self._evicts_again_at",
          "", "tests/connectors/stores/disk/test_store.py::test_a_disk_that_stays_full_does_not_empty_the_folder"),
    Guard("store-late-read", "connectors/stores/disk/threads.py", "0 if self.abandoned.is_set() else write()",
          "write()", "tests/connectors/stores/disk/test_store.py::"
          "test_a_cancelled_get_does_not_wait_for_a_hung_read_which_then_leaves_the_buffer_alone"),
    Guard("store-full-disk", "connectors/stores/disk/writer.py", "error.errno in _DISK_FULL and", "False and",
          "tests/connectors/stores/disk/test_store.py::test_a_full_disk_evicts"),
    Guard("store-folder-cap", "connectors/stores/disk/writer.py", "old = recorded(file)", "old = None",
          "tests/connectors/stores/disk/test_store.py::test_a_writer_that_is_told_no_cap_keeps_the_folders"),
]
# fmt: on
