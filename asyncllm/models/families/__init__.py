"""The supported architectures. To add a family, describe it in a file of this folder and give it a row here."""

from asyncllm.models.families import gemma, gpt2, llama, mistral, phi3, qwen

FAMILIES = {
    "LlamaForCausalLM": llama.LLAMA,
    "MistralForCausalLM": mistral.MISTRAL,
    "Qwen2ForCausalLM": qwen.QWEN2,
    "Qwen3ForCausalLM": qwen.QWEN3,
    "Gemma2ForCausalLM": gemma.GEMMA2,
    "Gemma3ForCausalLM": gemma.GEMMA3,
    "Gemma3ForConditionalGeneration": gemma.GEMMA3,  # only its text model is run
    "Phi3ForCausalLM": phi3.PHI3,
    "GPT2LMHeadModel": gpt2.GPT2,
}
