"""Fields that a route lacks and that would change its answer: OpenAI's, vLLM's, and those of our other routes.

Each table maps a field to its harmless values; any other value is refused. A field that is in no table is ignored.
"""

from collections.abc import Collection, Mapping
from typing import Any

from asyncllm.types.errors import VLLMValidationError

Unsupported = Mapping[str, tuple[object, ...]]

# Fields that are part of a prompt. A route refuses those that its own struct lacks.
OF_PROMPTS: Unsupported = {
    "chat_template": (),
    "documents": ([],),
    "enable_thinking": (),
    "functions": ([],),
    "input": (),
    "instructions": ("",),
    "messages": ([],),
    "previous_response_id": (),
    "prompt": ("",),
    "prompt_embeds": (),
    "reasoning": ({},),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "system": ("",),
    "thinking": (),
    "tools": ([],),
    "truncate_prompt_tokens": (),
}
OF_GENERATION: Unsupported = {
    **OF_PROMPTS,
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "max_new_tokens": (),
    "modalities": (["text"],),
    "moderation": (),
    "repetition_detection": (),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}
# For the APIs that give one answer, as a list of blocks. They lack these fields of chats, or of each other.
OF_BLOCK_APIS: Unsupported = {
    **OF_GENERATION,
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    "include_stop_str_in_output": (False,),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_output_tokens": (),
    "max_tokens": (),
    "n": (1,),
    "output_config": ({},),
    "output_format": (),
    "parallel_tool_calls": (True,),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "stop": ([],),
    "stop_sequences": ([],),
    "text": ({},),
}
OF_EMBEDDINGS: Unsupported = {
    **OF_PROMPTS,
    "embed_dtype": ("float32",),
    "endianness": ("little", "native"),
    "instruction": ("",),
    "kv_transfer_params": ({},),
    "stream": (False,),
    "task": ("embed",),
    "vllm_xargs": ({},),
}
OF_CLASSIFYING: Unsupported = {
    **OF_EMBEDDINGS,
    "activation": (True,),
    "chat_template_kwargs": ({},),
    "dimensions": (),
    "max_chunks_per_doc": (),
    "max_tokens_per_doc": (0,),
    "max_tokens_per_query": (0,),
    "pooling_type": (),
    "rank_fields": ([], ["text"]),
    "raw_scores": (False,),
    "softmax": (True,),
    "task": ("classify", "score"),
}
OF_DETOKENIZING: Unsupported = {"skip_special_tokens": (False,)}

# The fields that do the same job on other routes.
_LENGTHS = ("max_tokens", "max_output_tokens")
_EFFORTS = ("reasoning_effort", "reasoning.effort", "output_config.effort")
_INSTEAD: Mapping[str, tuple[str, ...]] = {
    "functions": ("tools",),
    **dict.fromkeys(("activation", "raw_scores", "softmax"), ("use_activation",)),
    **dict.fromkeys(("max_chunks_per_doc", "max_tokens_per_doc", "max_tokens_per_query"), ("truncate_prompt_tokens",)),
    "function_call": ("tool_choice",),
    "response_format": ("text.format", "output_config.format"),
    "stop": ("stop_sequences",),
    "stop_sequences": ("stop",),
    **dict.fromkeys((*_LENGTHS, "max_new_tokens", "max_completion_tokens"), _LENGTHS),
    **dict.fromkeys(("enable_thinking", "reasoning", "reasoning_effort", "thinking"), _EFFORTS),
    **{name: (f"structured_outputs.{name.removeprefix('guided_')}",) for name in OF_GENERATION if "guided_" in name},
}


def refuse_unsupported(
    given: Mapping[str, Any], unsupported: Unsupported, where: str = "on this route", fields: Collection[str] = ()
) -> None:
    """The error suggests another field only if it is among the route's `fields`."""
    for name, harmless in unsupported.items():
        if given.get(name) is not None and given[name] not in harmless:
            others = (other for other in _INSTEAD.get(name, ()) if other.partition(".")[0] in fields)
            instead = next((f": use {other}" for other in others), "")
            raise VLLMValidationError(f"{name} is not supported {where}{instead}", parameter=name)
