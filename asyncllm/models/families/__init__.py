"""The supported architectures. To add a family, describe it in a file of this folder and give it a row here."""

from asyncllm.models.families import (
    gemma,
    gemma4,
    glm4,
    glm_moe,
    gpt2,
    gpt_oss,
    granite,
    laguna,
    llama,
    mistral,
    mixtral,
    olmo,
    phi3,
    qwen,
    qwen_moe,
    smollm3,
)

FAMILIES = {
    "LlamaForCausalLM": llama.LLAMA,
    "MistralForCausalLM": mistral.MISTRAL,
    "MinistralForCausalLM": mistral.MINISTRAL,
    "Ministral3ForCausalLM": mistral.MINISTRAL3,
    "GraniteForCausalLM": granite.GRANITE,
    "Olmo2ForCausalLM": olmo.OLMO2,
    "Olmo3ForCausalLM": olmo.OLMO3,
    "SmolLM3ForCausalLM": smollm3.SMOLLM3,
    "Glm4ForCausalLM": glm4.GLM4,
    "Qwen2ForCausalLM": qwen.QWEN2,
    "Qwen3ForCausalLM": qwen.QWEN3,
    "Gemma2ForCausalLM": gemma.GEMMA2,
    "Gemma3ForCausalLM": gemma.GEMMA3,
    "Gemma3ForConditionalGeneration": gemma.GEMMA3,  # only its text model is run
    "Gemma4ForCausalLM": gemma4.GEMMA4,
    "Gemma4ForConditionalGeneration": gemma4.GEMMA4,
    "Gemma4UnifiedForCausalLM": gemma4.GEMMA4_UNIFIED,
    "Gemma4UnifiedForConditionalGeneration": gemma4.GEMMA4_UNIFIED,
    "Phi3ForCausalLM": phi3.PHI3,
    "GPT2LMHeadModel": gpt2.GPT2,
    "Qwen3MoeForCausalLM": qwen_moe.QWEN3_MOE,
    "MixtralForCausalLM": mixtral.MIXTRAL,
    "Glm4MoeForCausalLM": glm_moe.GLM4_MOE,
    "GptOssForCausalLM": gpt_oss.GPT_OSS,
    "LagunaForCausalLM": laguna.LAGUNA,
}
MULTIMODAL = {"Mistral3ForConditionalGeneration": mistral.MISTRAL3}
