"""What config.json says about a model's experts, and about the router that chooses among them."""

from dataclasses import dataclass
from typing import Any, Literal

from asyncllm.models.families.family import Family, Settings
from asyncllm.models.settings import CheckedSettings
from asyncllm.ops.kernels import MAX_EXPERTS
from asyncllm.types.errors import StartupError

# The settings of the simplest experts: a softmax router, and no shared expert. Where a family doesn't read one of them,
# `transformers` ignores it, but other engines may not. So a value that would change the answer is refused.
_SIMPLEST: Settings = {
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1,
    "n_group": 1,
    "topk_group": 1,
    "moe_router_logit_softcapping": 0,
    "n_shared_experts": 0,
    "shared_expert_intermediate_size": 0,
    "swiglu_alpha": 0,
    "swiglu_limit": 0,
}
# These say which layers have experts. A wrong answer to that can't go unseen, since the tensors would not be there.
_EVERY_LAYER: Settings = {
    "enable_moe_block": True,
    "first_k_dense_replace": 0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "mlp_layer_types": None,
}


@dataclass(frozen=True)
class ExpertsConfig:
    """The fields' names are part of stored chunks' keys, so never rename one."""

    layers: tuple[bool, ...]  # whether each layer has experts
    count: int
    top_k: int
    width: int  # of an expert's inner activations
    shared_width: int  # likewise for the expert that every token uses, or 0
    scoring: Literal["softmax", "sigmoid"]
    normalize: bool
    scale: float
    groups: int
    top_groups: int
    logit_cap: float  # the soft cap on the router's logits, or 0
    swiglu_alpha: float  # the slope in gpt-oss's activation, or 0 for the model's usual activation
    swiglu_limit: float
    unbiased: bool  # a sigmoid router that chooses by its plain scores, with no bias added

    def describe(self) -> dict[str, Any]:
        """What is zero is left out, so that a new field keeps the keys of the models that don't use it."""
        return {name: value for name, value in vars(self).items() if value}


def read_experts(family: Family, config: Settings, layers: int) -> ExpertsConfig | None:
    """None if no layer has experts."""
    if (mixture := family.mixture) is None:
        return None
    implied = {**_SIMPLEST, **_EVERY_LAYER, **mixture.implied}
    # A family reads the settings that it has a default for. For it, the others always have their implied values.
    own = {name for name in implied if family.aliases.get(name, name) in family.defaults}
    values: dict[str, Any] = {**config, **implied, **{name: config[name] for name in own if name in config}}
    count_name = next((name for name in mixture.count_names if name in config), mixture.count_names[-1])
    checked = CheckedSettings(values, family.aliases)
    is_dense_qwen = "mlp_only_layers" in own and values.get(count_name) == 0  # only Qwen3-MoE may have 0 experts
    if is_dense_qwen or not any(sparse := _sparse_layers(checked, layers)):
        return None
    for name in _SIMPLEST:
        if config.get(name, values[name]) != values[name]:
            raise StartupError(
                f"config.json: {name} = {config[name]!r:.80} is not supported for {family.model_type} models"
            )

    count, width = checked.size(count_name), checked.size("moe_intermediate_size")
    top_k, groups, top_groups = map(checked.size, ("num_experts_per_tok", "n_group", "topk_group"))
    if count > MAX_EXPERTS:
        raise StartupError(f"config.json: {count_name} is {count}, but a layer may have only {MAX_EXPERTS} experts")
    if count % groups or (groups > 1 and count < 2 * groups):
        raise StartupError(f"config.json: n_group is {groups}, but {count} experts make no such groups of two or more")
    if top_groups > groups:
        raise StartupError(f"config.json: topk_group is {top_groups}, but n_group is only {groups}")
    if top_k > (eligible := count // groups * top_groups):
        name = family.aliases.get("num_experts_per_tok", "num_experts_per_tok")
        raise StartupError(f"config.json: {name} is {top_k}, but there are only {eligible} experts to choose from")
    return ExpertsConfig(
        layers=sparse,
        count=count,
        top_k=top_k,
        width=width,
        shared_width=checked.count("shared_expert_intermediate_size") + checked.count("n_shared_experts") * width,
        scoring=values["scoring_func"],
        normalize=bool(values["norm_topk_prob"]),
        scale=checked.number("routed_scaling_factor", 1),
        groups=groups,
        top_groups=top_groups,
        logit_cap=checked.number("moe_router_logit_softcapping", 0),
        swiglu_alpha=checked.number("swiglu_alpha", 1) if "swiglu_alpha" in own else 0,
        swiglu_limit=checked.number("swiglu_limit", 1) if "swiglu_limit" in own else 0,
        unbiased="use_expert_bias" in family.defaults and not config.get("use_expert_bias"),
    )


def _sparse_layers(settings: CheckedSettings, layers: int) -> tuple[bool, ...]:
    """Whether each layer has experts."""
    values = settings.values
    if not values["enable_moe_block"]:
        return (False,) * layers
    if (kinds := values["mlp_layer_types"]) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers or any(one not in ("dense", "sparse") for one in kinds):
            raise StartupError(f"config.json: mlp_layer_types must be dense or sparse, {layers} times")
        return tuple(kind == "sparse" for kind in kinds)
    if not isinstance(dense := values["mlp_only_layers"], list):
        raise StartupError(f"config.json: mlp_only_layers must be a list of layers, not {dense!r:.80}")
    first, step = settings.count("first_k_dense_replace"), settings.size("decoder_sparse_step")
    return tuple(layer >= first and layer not in dense and (layer + 1) % step == 0 for layer in range(layers))
