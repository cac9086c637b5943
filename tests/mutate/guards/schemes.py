from tests.mutate.guard import Guard

SCHEMES = "asyncllm/checkpoints/schemes/"
CONFIGS = "tests/checkpoints/test_schemes.py::"
REFUSED = CONFIGS + "test_what_would_change_the_answers_is_refused_by_name"
UNSUITED = CONFIGS + "test_settings_that_do_not_suit_a_quantized_checkpoint"
TENSORS = "tests/quantized/schemes/test_bad_tensors.py::"
ROUNDING = "tests/checkpoints/test_rounding.py::"


def fault(case):
    return f"{TENSORS}test_a_fault_in_a_tensor_is_named[{case}]"


# fmt: off
GUARDS = [
    Guard("scheme-unused-tensor", SCHEMES + "source.py", "tensors.refuse_unused()", "pass",
          fault("modelopt-nvfp4-pre_quant_scale-unknown")),
    Guard("scheme-shape", SCHEMES + "tensors.py", "if shapes and shape not in shapes:", "if False:",
          fault("awq-qzeros-short")),
    Guard("scheme-dtype", SCHEMES + "tensors.py", "if dtype not in dtypes:", "if False:",
          fault("modelopt-nvfp4-weight_scale-bytes")),
    Guard("scheme-nan-code", SCHEMES + "scaled.py", "(stored | 0x80).max() == 0xFF", "False",
          fault("ct-fp8-weight-nan")),
    Guard("scheme-global-scale", SCHEMES + "scaled.py", ".isfinite().all():", ".numel():",
          fault("ct-nvfp4-weight_global_scale-inf")),
    Guard("scheme-uneven-groups", SCHEMES + "assembly.py", "if not torch.equal(groups.long(),",
          "if False and torch.equal(groups.long(),", fault("gptq-desc-act-g_idx-uneven")),
    Guard("scheme-symmetric", SCHEMES + "assembly.py", "if not self.allows_zeros:", "if False:",
          fault("gptq-qzeros-off centre")),
    Guard("scheme-3-bit-zeros", SCHEMES + "gptq.py", " and (bits in _ONE_IN_EACH or not v1)", "",
          fault("gptq-3-desc-act-qzeros-one off centre")),
    Guard("scheme-lost-zeros", SCHEMES + "compressed_tensors.py", " and not assembly.needs_zeros", "",
          fault("ct-w4a16-zeros-weight_zero_point-missing")),
    Guard("scheme-ambiguous", SCHEMES + "assembly.py", "for variant in fitting}) > 1:", "for variant in fitting}) > 9:",
          TENSORS + "test_a_config_that_does_not_fit_the_tensors"),
    Guard("scheme-borrowed-zero", SCHEMES + "gptq.py", "if v1 and bits in _ONE_IN_EACH:", "if False:",
          "tests/quantized/schemes/test_formats.py::test_gptqmodels_two_formats"),
    Guard("scheme-transform", SCHEMES + "compressed_tensors.py", "in transform.apply:", "in ():", REFUSED),
    Guard("scheme-rotation", SCHEMES + "gptq.py", '"rotation", ', "", REFUSED),
    Guard("scheme-side-files", "asyncllm/checkpoints/hub.py", "hf_quant_config|", "",
          "tests/checkpoints/test_hub.py::test_a_quantizers_own_file_is_read_before_the_weights_download"),
    Guard("scheme-flag-agrees", "asyncllm/config/quantization.py", "if name and stored and not", "if False and not",
          UNSUITED),
    Guard("scheme-kv-sharing", "asyncllm/config/quantization.py", "stored or name", "name", UNSUITED),
    Guard("scheme-rounded-once", "asyncllm/worker/quantization.py", " or source.quantization", "",
          "tests/quantized/schemes/test_serving.py::test_a_name_that_agrees_changes_no_bit_and_nor_does_a_batch"),
    Guard("scheme-round-transposed", "asyncllm/checkpoints/rounding.py", "if in_layer and self._transposed:",
          "if False:", ROUNDING + "test_the_engine_runs_the_rounded_weights"),
]
# fmt: on
