"""Granite, which includes those Granite 4 models that have neither experts nor Mamba layers."""

from asyncllm.checkpoints.gguf.architectures.architecture import Architecture, Config, Reading

_MAMBA_SIZES = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


def _read(reading: Reading) -> Config:
    keys = reading.keys
    keys.allow("rope.scaling.finetuned", True)  # here false means that there is no RoPE
    # Granite 4 has these keys all the same. Its MLP is a shared expert without any routed ones.
    keys.ignore(*(f"ssm.{size}" for size in _MAMBA_SIZES))
    return {
        "intermediate_size": keys.count("expert_shared_feed_forward_length") or reading.config["intermediate_size"],
        "attention_multiplier": keys.number("attention.scale", 0) or reading.config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
    }


GRANITE = Architecture("granite", _read, interleaves_heads=True)
