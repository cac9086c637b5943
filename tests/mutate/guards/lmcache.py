from tests.mutate.guard import Guard

ZMQ = "connectors/stores/lmcache_zmq/"
MODES = "tests/connectors/stores/lmcache_zmq/test_modes.py::"
STAGING = "tests/connectors/stores/lmcache_zmq/test_staging.py::"
KILLED = STAGING + "test_the_next_client_frees_what_a_killed_one_left_and_nothing_else"
KEPT = MODES + "test_a_session_that_is_kept_never_gives_an_older_value"
FREED = STAGING + "test_the_pages_of_an_unanswered_copy_are_freed_once_that_is_safe"

# fmt: off
GUARDS = [
    Guard("lmcache-late-copy", ZMQ + "staging.py", "self.is_spoiled = True\n            raise", "raise",
          STAGING + "test_a_late_get_does_not_reach_the_next_one"),
    Guard("lmcache-one-copy", ZMQ + "staging.py", "len(other) != len(slot)", "True",
          MODES + "test_overlapping_gets_keep_their_values_apart_on_a_server_with_several_workers"),
    Guard("lmcache-late-put", ZMQ + "shared_memory.py", "self._in_use[:] = in_use", "pass",
          STAGING + "test_a_late_put_still_stores_its_own_value"),
    Guard("lmcache-rest-at-close", ZMQ + "registration.py", "self._free_unregistered(before=math.inf)", "pass", FREED),
    Guard("lmcache-rest-in-time", ZMQ + "registration.py", "started - LATE_COPY_SECONDS", "-math.inf", FREED),
    Guard("lmcache-rest-room", ZMQ + "shared_memory.py", "st_blocks * 512", "st_blocks * 0", FREED),
    Guard("lmcache-orphans", ZMQ + "client.py", "shared_memory.remove_orphans()", "pass", KILLED),
    Guard("lmcache-live-segment", ZMQ + "shared_memory.py",
          "fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)\n            _remove", "_remove", KILLED),
    Guard("lmcache-pages-freed", ZMQ + "shared_memory.py", "memory.madvise(mmap.MADV_REMOVE, start, length)", "pass",
          KILLED),
    Guard("lmcache-reserve", ZMQ + "lmcache_driven.py", "await self._area.reserve()", "pass",
          STAGING + "test_a_full_dev_shm_is_named_or_done_without"),
    Guard("lmcache-copy-probe", ZMQ + "lmcache_driven.py", "await rpc.attempt(connection, [probe], marker)", "pass",
          MODES + "test_a_server_that_takes_our_memory_but_cannot_copy_is_not_trusted"),
    Guard("lmcache-pool-name", ZMQ + "shared_memory.py", r"[^/\0]*", ".*",
          MODES + "test_only_a_plain_file_with_a_pools_name_is_opened"),
    Guard("lmcache-pool-bounds", ZMQ + "engine_driven.py", " or not 0 <= slot.offset <= pool_size - layout.size", "",
          MODES + "test_a_place_outside_the_pool_is_an_error"),
    Guard("lmcache-pool-owner", ZMQ + "engine_driven.py", "if not same:", "if False:",
          MODES + "test_another_servers_pool_of_the_same_name_is_not_read"),
    Guard("lmcache-session-hashes", ZMQ + "session.py", " and not self._transferred", "",
          MODES + "test_a_session_that_has_stored_is_not_used_for_another_key"),
    Guard("lmcache-stale-session", ZMQ + "store.py", "self._sessions.forget_found(address)", "pass", KEPT),
    Guard("lmcache-touch-versions", ZMQ + "store.py", "if count > 1]", "if False]",
          MODES + "test_a_touched_object_outlives_newer_ones_in_a_full_server"),
    Guard("lmcache-stale-miss", ZMQ + "store.py", "self._sessions.absent.discard(address)", "pass",
          MODES + "test_a_put_skips_its_lookup_after_a_miss_but_not_after_a_get"),
    Guard("lmcache-restart", ZMQ + "client.py", "registration.recheck_modes()", "registration.require_renewal()",
          MODES + "test_the_mode_is_picked_again_after_a_restart"),
    Guard("lmcache-unchecked-layout", ZMQ + "registration.py", "if not self._layouts[0].is_row:", "if False:",
          MODES + "test_sharing_with_vllm_takes_only_a_mode_that_checks_the_layout"),
]
# fmt: on
