"""Cache groups on the host runtime: the kernels see one pool through views with different shapes."""

import pytest

from tests.kvcache.test_layout import assert_parts_are_copied_layer_by_layer
from tests.oracle import random_prompt, run_together, scored_tokens
from tests.windowed import write_model

SIZES = {"head_dim": 64, "global_head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 3, "num_kv_shared_layers": 0}
ENGINE = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 64, "num_gpu_blocks_override": 3}


def test_a_part_has_its_layers_in_the_models_order(make_ops):
    assert_parts_are_copied_layer_by_layer(make_ops())


@pytest.mark.usefixtures("certain_hits", "no_checks")
def test_layers_of_two_shapes_load_the_last_window(make_ops, tmp_path, monkeypatch):
    """A new pool is all NaN, so the second engine would show a read from before the window that it has loaded."""
    monkeypatch.setattr("asyncllm.engine.build_ranks.select_ops", lambda *_, **__: make_ops())
    args = write_model(tmp_path, "gemma4", sliding_window=8, **SIZES) | ENGINE
    args |= {"dtype": "float16", "kv_store": (tmp_path / "store").as_uri(), "kv_chunk_size": 16}
    folder = args.pop("model")
    (cold,), (warm,) = (run_together(folder, [random_prompt(0, 35)], args, max_tokens=2) for _ in range(2))
    assert (warm.num_cached_tokens, scored_tokens(warm)) == (32, scored_tokens(cold))
