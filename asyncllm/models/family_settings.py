"""Finds the family that a config.json describes, and brings its settings into the one spelling that we read."""

from asyncllm.models.families import ENCODERS, FAMILIES, MULTIMODAL
from asyncllm.models.families.family import OPTIONS, Family, Multimodal, Settings
from asyncllm.models.fields import CONFIG_FIELDS
from asyncllm.models.settings import CheckedSettings
from asyncllm.types.errors import StartupError

CLASSIFIER_SUFFIX = "ForSequenceClassification"
# From `hidden_act` to the kernels' name for it.
ACTIVATION_NAMES = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu": "gelu_erf",
}


def read_settings(stored: Settings) -> tuple[Family, Settings]:
    """The model's family, and its settings under Llama's names, with the defaults filled in and nulls removed."""
    family = _find_family(stored)
    text_model = stored.get("text_config")
    config = {**stored, **(text_model if isinstance(text_model, dict) else {})}
    # Options that this family doesn't read are dropped. partial_rotary_factor is kept so that it can be refused,
    # because other engines apply it to any family.
    ignored = set(OPTIONS) - {*family.options, "partial_rotary_factor"}
    ignored |= {"rope_parameters"} if config.get("rope_parameters") is None else set()  # null asks for the default
    config = {**family.defaults, **{name: config[name] for name in config.keys() - ignored}, **family.fixed}
    config |= {ours: config[theirs] for ours, theirs in family.aliases.items() if config.get(theirs) is not None}
    config = dict(family.respell({name: value for name, value in config.items() if value is not None}))
    if config.get("hidden_act", "silu") not in list(ACTIVATION_NAMES):
        raise StartupError(
            f"hidden_act {config['hidden_act']!r} is not supported; these are: {', '.join(ACTIVATION_NAMES)}"
        )
    if refusal := (CONFIG_FIELDS | family.fields).refusal("config.json", config):
        raise StartupError(refusal)
    return family, config


def architecture_of(config: Settings) -> str | None:
    architectures = config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else None


def _find_family(config: Settings) -> Family:
    """A model may be saved with its own head, with none, or with a classifier's. Any other head is refused."""
    architecture, model_type = architecture_of(config), config.get("model_type")

    def require_type(*types: str) -> None:
        """`transformers` picks the model by its type and vLLM by its architecture, so the two must agree."""
        if model_type not in (None, *types):
            raise StartupError(f"config.json: model_type {model_type!r} and architecture {architecture!r} disagree")

    for name, family in (FAMILIES | ENCODERS).items():
        # A multimodal model's type is that of its text model without "_text".
        own_types = family.model_type, family.model_type.removesuffix("_text")
        classifier = family.bare_architecture.removesuffix("Model") + CLASSIFIER_SUFFIX
        if architecture in (name, family.bare_architecture, classifier) or (
            not architecture and model_type in own_types
        ):
            require_type(*own_types, *family.other_types)
            return family
    for name, multimodal in MULTIMODAL.items():
        if architecture == name or (not architecture and model_type == multimodal.model_type):
            require_type(multimodal.model_type)
            return _find_text_family(multimodal, config.get("text_config"))
    supported = ", ".join([*FAMILIES, *MULTIMODAL, *(family.bare_architecture for family in ENCODERS.values())])
    raise StartupError(f"architecture {architecture or model_type!r} is not supported; these are: {supported}")


def _find_text_family(multimodal: Multimodal, text_config: object) -> Family:
    if not isinstance(text_config, dict):
        raise StartupError(f"config.json: a {multimodal.model_type} model needs a text_config")
    types = [family.model_type for family in multimodal.text_families]
    settings = CheckedSettings({"model_type": types[0], **text_config}, {"model_type": "text_config's model_type"})
    return multimodal.text_families[types.index(settings.choice("model_type", types))]
