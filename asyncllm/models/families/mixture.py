"""How a family with experts describes them. Every default here is Qwen3-MoE's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncllm.types.field_table import FieldTable


class ExpertNames(NamedTuple):
    """What a checkpoint calls the parts of a layer with experts. Expert N's modules are under `{experts}.N.`."""

    norm: str | None = None  # in place of `Names.mlp_norm`
    router: str = "mlp.gate"
    choice_bias: str = "mlp.gate.e_score_correction_bias"  # a tensor, which only a sigmoid router has
    expert_scales: str | None = None  # a tensor, which multiplies each expert's weight in the sum
    experts: str = "mlp.experts"
    up: tuple[str, str] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    shared: str = "mlp.shared_experts"
    shared_gate: str | None = None  # a module with one output, whose sigmoid multiplies the shared expert's result


@dataclass(frozen=True)
class Mixture:
    """`experts_config.py` lists the settings. A family reads one only if `Family.defaults` has a value for it."""

    # The first is how `transformers` names the modules in memory. A checkpoint may have any of them.
    spellings: tuple[ExpertNames, ...] = (ExpertNames(),)
    count_names: tuple[str, ...] = ("num_local_experts", "num_experts")  # the first that config.json has is taken
    # What the family always does, where that is not the simplest choice. A config that asks for another is refused.
    implied: Mapping[str, Any] = field(default_factory=dict)
    epsilon: float = 1e-20  # added to the sum by which the chosen scores are normalized
    biases: bool = False  # on the router and on each expert's modules
    # In memory, `transformers` has the experts transposed, with gate and up alternating. Adapters follow that.
    gpt_oss_layout: bool = False
    beside_mlp: bool = False  # the layer keeps its MLP, as `layers/experts_beside_mlp.py` describes


SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
# DeepSeek-V3's, which GLM-4's experts follow.
SIGMOID_GROUPS = Mixture(count_names=("num_local_experts", "n_routed_experts"), implied=SIGMOID)

# fmt: off
MIXTURE_FIELDS = FieldTable(
    honoured={  # or, in a family that lacks the setting, checked by `read_experts`
        "num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size",
        "n_shared_experts", "shared_expert_intermediate_size", "swiglu_alpha", "swiglu_limit",
        "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group", "moe_router_logit_softcapping",
        "first_k_dense_replace", "decoder_sparse_step", "mlp_only_layers", "mlp_layer_types",
    },
    harmless={
        "output_router_logits", "router_aux_loss_coef", "router_jitter_noise",  # used only in training
        "num_mtp_layers", "num_nextn_predict_layers",  # layers after the last, which only guess drafts
    },
    refused={"moe_apply_router_weight_on_input": (False,), "moe_layer_freq": (1,)},
)
# fmt: on
