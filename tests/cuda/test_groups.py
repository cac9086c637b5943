"""Cache groups on the host runtime: the kernels see one pool through views with different shapes."""

import pytest

from tests.kvcache.test_layout import assert_parts_are_copied_layer_by_layer
from tests.oracle import random_prompt, run_together, scored_tokens
from tests.windowed import write_model

SIZES = {"head_dim": 64, "global_head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 3, "num_kv_shared_layers": 0}
ENGINE = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64, "num_gpu_blocks_override": 4}


def test_a_part_has_its_layers_in_the_models_order(make_ops):
    assert_parts_are_copied_layer_by_layer(make_ops())


@pytest.mark.usefixtures("certain_hits")
def test_layers_of_two_shapes_reuse_each_others_blocks_and_load_the_last_window(make_ops, tmp_path, monkeypatch):
    model = write_model(tmp_path, "gemma4", sliding_window=8, **SIZES)
    folder, args = model.pop("model"), model | ENGINE | {"dtype": "float16", "enable_prefix_caching": False}
    prompts, answer = [random_prompt(0, 47), random_prompt(1, 3)], {"max_tokens": 3}
    expected = run_together(folder, prompts, args | {"device": "cpu"}, **answer)

    monkeypatch.setattr("asyncllm.engine.build.select_ops", lambda *_, **__: make_ops())
    monkeypatch.setattr("asyncllm.ops.cuda.backend.failing_ops", lambda *_, **__: [])  # slow here
    args |= {"kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 16}
    outputs = run_together(folder, prompts, args, **answer)
    for output, on_cpu in zip(outputs, expected, strict=True):
        assert output.outputs[0].cumulative_logprob == pytest.approx(on_cpu.outputs[0].cumulative_logprob, abs=0.005)
    (warm,) = run_together(folder, prompts[:1], args, **answer)
    assert (warm.num_cached_tokens, scored_tokens(warm)) == (32, scored_tokens(outputs[0]))
