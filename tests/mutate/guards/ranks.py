from tests.mutate.guard import Guard

FAMILIES, FEATURES, FAILURES = (f"tests/ranks/test_{name}.py::" for name in ("families", "features", "failures"))
BITS = FAMILIES + "test_the_bits_and_the_stored_objects_are_those_of_one_rank"
ON_ONE_RANK = FAILURES + "test_a_step_that_hangs_or_raises_on_one_rank"
KILLED = FAILURES + "test_no_follower_outlives_a_parent_that_is_killed"
LEADER, WATCHDOG, LOADER = "asyncllm/ranks/leader.py", "asyncllm/ranks/watchdog.py", "asyncllm/models/loader.py"

# fmt: off
GUARDS = [
    Guard("tp-step-ends-together", "asyncllm/models/decoder.py", "fwd.wait_for_ranks()", "pass",
          FEATURES + "test_a_step_is_not_complete_until_every_rank_has_written_its_kv"),
    Guard("tp-sampled-tokens", "asyncllm/models/layers/lookup.py", "ops.call(partial(ranks.broadcast, batch.sampled))",
          "pass", FEATURES + "test_what_rank_0_samples_is_what_all_ranks_go_on_from"),
    Guard("tp-exact-splits-outputs", LOADER, " or self.ops.exact or ", " or ", BITS + "[llama]"),
    Guard("tp-bias-once", LOADER, "if share.inputs is not None and self.ranks.rank:", "if False:",
          FAMILIES + "test_adapters_on_every_module[gpt_oss]"),
    Guard("tp-whole-blocks", LOADER, " and spec.inputs % (self.ranks.size * BLOCK) == 0", "",
          FEATURES + "test_quantized_rows_are_cut_only_between_blocks[768-768]"),
    Guard("tp-norm-over-all-heads", "asyncllm/models/layers/qkv_steps.py",
          "fwd.ops.gather_columns(whole, self.own_columns, qkv)", "pass", BITS + "[olmo2]"),
    Guard("tp-stale-padding", "asyncllm/ranks/whole_kv.py", "payload.fill(0)", "pass",
          FEATURES + "test_no_stale_bytes_of_a_buffer_are_stored"),
    Guard("tp-neighbouring-pieces", "asyncllm/ranks/kv_copies.py", "if len(copy.extent) < copy.nbytes:", "if False:",
          FEATURES + "test_stores_are_shared_with_8_bits_and_small_pieces"),
    Guard("tp-same-weights", LEADER, "if theirs[name] != ours:", "if False:",
          FAILURES + "test_ranks_that_find_different_weights_do_not_start"),
    Guard("tp-no-room", "asyncllm/ranks/whole_kv.py", "if max(blocks) < 0:", "if False:",
          FEATURES + "test_a_snapshot_for_which_the_pool_has_no_room_is_computed"),
    Guard("tp-follower-stops", "asyncllm/ranks/follower.py", "self.wrap_runner = FollowingRunner", "pass",
          FAILURES + "test_a_follower_launches_no_step_after_one_has_failed"),
    Guard("tp-size-first", "asyncllm/engine/build.py", "ModelSpec(config).check_rank_count(args.tensor_parallel_size)",
          "pass", FAILURES + "test_a_size_that_does_not_divide_the_model_is_refused_before_any_weight_is_read"),
    Guard("tp-silent-rank", WATCHDOG, "if self._now > at + self.patience_seconds:", "if False:",
          FAILURES + "test_a_rank_that_dies_or_stops_fails_every_waiter"),
    Guard("tp-stuck-rank", LEADER, "self.ranks.waiting = self._watchdog.waiting", "pass", ON_ONE_RANK),
    Guard("tp-vanished-machine", LEADER, "self.ranks.limit_waits(self._watchdog.patience_seconds + ", "(",
          FAILURES + "test_the_engine_closes_after_another_machine_has_vanished"),
    Guard("tp-idle-health", "asyncllm/engine/loop.py", "self.error = error = ",
          "error = ", FAILURES + "test_an_idle_server_reports_a_dead_rank"),
    Guard("tp-forked-parent", "asyncllm/ranks/follower_main.py", "lambda: os.getppid() == parent",
          "lambda: True", KILLED),
    Guard("tp-stopped-orphan", "asyncllm/ranks/local.py", ", process_group=0", "", KILLED),
]
