"""The example that /docs sends for each route. Each is short, harmless, and works on any model that serves it."""

from asyncllm.server.api.fields import Json

_QUESTION = "What is a lighthouse for?"
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_LENGTH = 32
_DOCUMENTS = ["A lighthouse warns ships of rocks.", "Bread is made of flour."]

# They name no model, which stands for the server's own.
BODIES: dict[str, Json] = {
    "/v1/completions": {"prompt": "A lighthouse is", "max_tokens": _LENGTH},
    "/v1/chat/completions": {"messages": _MESSAGES, "max_tokens": _LENGTH},
    "/v1/embeddings": {"input": _QUESTION},
    **{path: {"query": _QUESTION, "documents": _DOCUMENTS} for path in ("/v1/rerank", "/rerank", "/v2/rerank")},
    **{path: {"queries": _QUESTION, "documents": _DOCUMENTS} for path in ("/score", "/v1/score")},
    "/classify": {"input": _QUESTION},
    "/v1/responses": {"input": _QUESTION, "max_output_tokens": _LENGTH},
    "/v1/messages": {"messages": _MESSAGES, "max_tokens": _LENGTH},
    "/v1/messages/count_tokens": {"messages": _MESSAGES},
    "/tokenize": {"prompt": _QUESTION, "return_token_strs": True},
    "/detokenize": {"tokens": [72, 73, 74]},
    "/v1/load_lora_adapter": {"lora_name": "example", "lora_path": "/path/to/your/adapter"},
    "/v1/unload_lora_adapter": {"lora_name": "example"},
    "/reset_prefix_cache": {"cache_salt": "example"},  # without a salt, trying it would empty everyone's cache
}


def path_parameters(model_name: str) -> dict[str, tuple[str, str]]:
    """The description and the example of each parameter in a path."""
    return {
        "model": ("An `id` from `/v1/models`.", model_name),
        "response_id": (
            "The `id` of a stored response. At `/docs`, executing `POST /v1/responses` fills it in.",
            "resp_0123456789abcdef0123456789abcdef",
        ),
    }
