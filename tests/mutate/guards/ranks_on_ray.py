from tests.mutate.guard import Guard

TICKETS, LAUNCHER, GROUP = "asyncllm/ranks/tickets.py", "asyncllm/ranks/on_ray.py", "asyncllm/ranks/ray_group.py"
CLUSTER, FLEET = "asyncllm/ranks/ray_cluster.py", "asyncllm/replicas/fleet.py"
DOOR, FLAGS = "tests/replicas/test_tickets.py::test_", "tests/replicas/test_flags.py::test_"
RANKS = "tests/replicas/on_cluster/test_ranks.py::test_"
WRONG = f"{DOOR}a_wrong_or_used_secret_gets_nothing"
ENGINE = f"{RANKS}an_engine_gives_one_ranks_tokens_and_ends_even_a_stopped_follower"
LACKS = f"{RANKS}what_the_cluster_lacks_is_refused_with_the_sizes_that_fit"
ON_CPU = f"{RANKS}ranks_on_the_cpu_keep_to_their_parts_of_a_node_and_keep_others_out"
ON_GPUS = f"{RANKS}each_rank_has_a_gpu_of_its_own_and_sees_the_others"
GIVEN = f"{RANKS}the_group_that_a_process_runs_in_is_used"
DEPLOYMENT = "asyncllm/replicas/deployment.py"
HUNG = (
    "tests/replicas/test_one_machine.py::"
    "test_a_hung_replica_is_killed_its_streams_end_in_their_own_apis_error_and_its_responses_stay"
)
ALONE = "tests/replicas/on_cluster/test_ranks.py::TestWithoutACluster::test_"

# fmt: off
GUARDS = [
    Guard("ray-followers-secret", TICKETS, "hmac.compare_digest(secret, one.followers_secret)", "True", WRONG),
    Guard("ray-ticket-once", TICKETS, " if one not in admitted)", ")", WRONG),
    Guard("ray-leaders-secret", TICKETS, "not hmac.compare_digest(answer, ticket.leaders_secret)", "False",
          f"{DOOR}a_follower_refuses_a_leader_without_the_secret"),
    Guard("ray-stranger-resets", TICKETS, "except OSError:", "except ():", f"{DOOR}strangers_hold_nobody_up"),
    Guard("ray-stranger-limit", TICKETS, "len(self._heard) > MOST_UNPROVEN", "False",
          f"{DOOR}only_so_many_strangers_may_wait"),
    Guard("ray-no-delay", TICKETS, "socket.TCP_NODELAY, 1", "socket.TCP_NODELAY, 0",
          f"{DOOR}connections_come_in_the_order_of_their_tickets_and_send_at_once"),

    Guard("ray-no-cluster", "asyncllm/engine/build_ranks.py", " and find_cluster()", "",
          f"{ALONE}the_ranks_run_on_this_machine"),
    Guard("ray-installed", CLUSTER, 'importlib.util.find_spec("ray") is None', "False",
          f"{FLAGS}what_cannot_work_is_refused_in_one_line"),
    Guard("ray-address", CLUSTER, '    check_address("RAY_ADDRESS", address)\n', "",
          f"{ALONE}the_address_of_a_remote_client_is_refused"),
    Guard("ray-sigterm", CLUSTER, "signal.signal(signal.SIGTERM, on_sigterm)", "pass", ENGINE),

    Guard("ray-group-removed", LAUNCHER, "ray.util.remove_placement_group(self._group)", "pass", ENGINE),
    Guard("ray-actors-killed", LAUNCHER, "ray.kill(actor)", "pass", GIVEN),
    Guard("ray-given-group-stays", LAUNCHER, "if self._owns_group:\n                ray.util.",
          "if True:\n                ray.util.", GIVEN),
    Guard("ray-given-group-size", GROUP, "len(bundles) < size", "False", GIVEN),
    Guard("ray-too-few", GROUP, "(room := share.count_that_fit(nodes)) < size", "False", LACKS),
    Guard("ray-device", LAUNCHER, 'device not in ("auto", "cpu", "cuda")', "False", LACKS),
    Guard("ray-busy-frees", LAUNCHER, "on_failure.callback(self.kill)", "pass", ON_CPU),
    Guard("ray-ranks-on-device", LAUNCHER, "places.count((host, device))", "1", ON_CPU),
    Guard("ray-cut-off", "asyncllm/ranks/ray_follower.py", 'hasattr(socket, "TCP_USER_TIMEOUT")', "False", ON_CPU),
    Guard("ray-gpus-visible", LAUNCHER, ', "runtime_env": ALL_GPUS_VISIBLE', "", ON_GPUS),
    Guard("ray-dead-at-start", LAUNCHER, "ray.get(ray.wait(calls, timeout=0)[0])", "pass",
          f"{RANKS}a_follower_that_dies_at_the_start_is_reported"),

    Guard("ray-replica-gpus", FLEET, '{"runtime_env": ALL_GPUS_VISIBLE}', "{}", GIVEN),
    Guard("ray-replica-cpus", FLEET, "(self.cpus_per_replica or 0) % ranks", "False",
          f"{FLAGS}what_cannot_work_is_refused_in_one_line"),
    Guard("ray-own-cluster-room", "asyncllm/replicas/cluster.py", "or fleet.actors_per_replica", "or 1",
          f"{FLAGS}the_commands_own_cluster_has_room_for_more_ranks_than_cores"),
    Guard("ray-replica-size", "asyncllm/replicas/rank_counts.py", "spec.check_rank_count(args.tensor_parallel_size)",
          "pass", f"{RANKS}a_size_that_does_not_divide_the_model_is_refused_before_ray_starts"),
    Guard("ray-replica-closes", "asyncllm/replicas/replica.py", "move_on_after(CLOSE_SECONDS)", "move_on_after(None)",
          f"{RANKS}a_replica_goes_even_if_its_engine_cannot_close"),
    Guard("ray-hung-replica-killed", DEPLOYMENT, ", controller_options=_CONTROLLER", "", HUNG),
    Guard("ray-hung-replica-found", DEPLOYMENT, "args.distributed_timeout_seconds / _FAILED_CHECKS", "30", HUNG),
    Guard("ray-replica-actors", "asyncllm/cli/serve_plan.py", " or (fleet and fleet.actors_per_replica > 1)", "",
          f"{RANKS}a_replica_whose_second_rank_is_killed_is_replaced_and_returns_warm"),
]
# fmt: on
