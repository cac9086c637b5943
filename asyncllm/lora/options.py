"""Says what we do with each option of PEFT's adapter_config.json."""

from collections.abc import Mapping
from typing import Any

CONFIG_FILE = "adapter_config.json"

# The options that we know. Any other must be off, so that one which PEFT adds later is refused instead of ignored.
_APPLIED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "ensure_weight_tying", "target_parameters"),
}
_IMPLIED_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "merge_weights"),
    # These only tune an initialization, and `init_lora_weights` says which one was used.
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    # Trainers add these: the learning rates of LoRA+, and the dtype that was trained in.
    *("loraplus_lr_ratio", "loraplus_lr_embedding", "lorap_lr_ratio", "lorap_emb_lr", "lora_dtype"),
}
_TRAINER_PREFIX = "unsloth_"  # Unsloth notes how it trained under such names, which PEFT ignores
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Any other changes the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def check_options(config: Mapping[str, Any]) -> None:
    known = _APPLIED | _IMPLIED_BY_TENSORS | _WITHOUT_EFFECT
    for name, value in config.items():
        if name in _CHOICES:
            supported = value in _CHOICES[name]
        else:
            supported = not value or name in known or name.startswith(_TRAINER_PREFIX)
        if not supported:
            raise ValueError(
                f"{CONFIG_FILE}: {name!r} = {value!r:.80} is not supported: merge the adapter into the model, or "
                "remove the option if only training uses it"
            )
    for option in ("modules_to_save", "target_parameters"):
        names = config.get(option) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{CONFIG_FILE}: {option} must be a list of names, not {names!r:.80}")
