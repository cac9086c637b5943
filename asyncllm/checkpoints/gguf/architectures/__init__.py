"""The supported values of `general.architecture`. To add one, describe it in a file here and give it a row."""

from asyncllm.checkpoints.gguf.architectures import (
    deepseek,
    gemma,
    glm,
    gpt2,
    gpt_oss,
    granite,
    laguna,
    llama,
    mistral3,
    olmo,
    phi3,
    qwen,
)

ARCHITECTURES = {
    "llama": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "gpt-oss": gpt_oss.GPT_OSS,
    "deepseek2": deepseek.DEEPSEEK2,
    "glm4": glm.GLM4,
    "glm4moe": glm.GLM4_MOE,
    "laguna": laguna.LAGUNA,
    "mistral3": mistral3.MISTRAL3,
    "granite": granite.GRANITE,
    "olmo2": olmo.OLMO2,
    "smollm3": llama.SMOLLM3,
    "phi3": phi3.PHI3,
    "gpt2": gpt2.GPT2,
}
