from tests.mutate.guard import Guard

EXPERTS, PLACES, PEFT = (f"asyncllm/lora/{name}.py" for name in ("experts", "places", "peft"))
TESTS = "tests/architectures/test_adapters.py::"
FAMILY = (TESTS + "test_every_module_of_each_family[{}]").format
PARTS, NAMED = TESTS + "test_one_part_at_a_time_through_two_slots[auto]", TESTS + "test_what_cannot_be_applied_is_named"
DEVICE = TESTS + "test_slots_that_do_not_fit_on_a_device_are_explained"

# fmt: off
GUARDS = [
    Guard("adapt-rank-by-rank", EXPERTS, "-1, target.experts).permute(2, 0, 1)", "target.experts, -1).permute(1, 0, 2)",
          FAMILY("gpt_oss")),
    Guard("adapt-alternating", "asyncllm/models/families/gpt_oss.py", "gpt_oss_layout=True,", "", FAMILY("gpt_oss")),
    Guard("adapt-router", "asyncllm/models/layers/router.py", "fwd.adapt(x, self.matrix, logits)", "pass", PARTS),
    Guard("adapt-parameter-patterns", "asyncllm/lora/pairs.py", "self.read(module, weight, target)",
          "self.read(module, module, target)", PARTS),
    Guard("adapt-own-slots", "asyncllm/lora/stacks.py", "slot * place.matrices, place.matrices", "0, place.matrices",
          PARTS),
    Guard("adapt-head-keys", PLACES, "((keys, _key_pairs), (values, _value_pairs))", "((values, _value_pairs), "
          "(keys, lambda pair, **sizes: [0 * half for half in _key_pairs(pair, **sizes)]))", FAMILY("deepseek_v3")),
    Guard("adapt-behind-the-rotary-part", "asyncllm/lora/stacks.py", "first_column + place.first_column",
          "place.first_column", FAMILY("deepseek_v3")),
    Guard("adapt-mixtral-names", "asyncllm/lora/targets.py", '"w1": GATE, "w3": UP', '"w1": UP, "w3": GATE',
          FAMILY("Mixtral-8x7B-Instruct-v0.1")),
    Guard("adapt-expert-exists", "asyncllm/lora/tensors.py", "int(index) < target.experts and ", "", NAMED),
    Guard("adapt-both-layouts", EXPERTS, "< len(found):", "< 0:", NAMED),
    Guard("adapt-two-names", EXPERTS, "elif expert in own[projection]:", "elif False:", NAMED),
    Guard("adapt-old-peft", EXPERTS, "(is_old or shape not in by_shape)", "shape not in by_shape",
          TESTS + "test_an_old_layout_is_refused_where_the_shape_cannot_show_it"),
    Guard("adapt-transposed", "asyncllm/lora/pairs.py", "if self._targets.transposed:", "if False:",
          "tests/lora/test_refusals.py::test_a_transposed_weight_as_a_target_parameter"),
    Guard("adapt-no-slot", PEFT, "targets.without_slots & {", "set() & {",
          TESTS + "test_target_modules_leave_the_others_without_slots"),
    Guard("adapt-host-memory", PEFT, '_check_memory("its pairs for the experts", weights, targets)', "pass",
          TESTS + "test_pairs_that_do_not_fit_in_host_memory_are_refused"),
    Guard("adapt-untouched", "ops/host.py", "dtype=dtype).view(rows, width)", "dtype=dtype).view(rows, width).zero_()",
          TESTS + "test_empty_slots_take_no_host_memory"),
    Guard("adapt-device-memory", "asyncllm/lora/room.py", "(needed := nbytes(places)) >",
          "0 * (needed := nbytes(places)) >", DEVICE),
    Guard("adapt-pool-memory", "asyncllm/engine/build_worker.py", "stacks.nbytes if stacks else 0", "0", DEVICE),
]
# fmt: on
