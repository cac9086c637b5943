"""What each field of a request means, in Markdown.

A key is a field's name, and serves every struct that has the field. `Struct.field` overrides it for one struct.
"""

_GENERAL = {
    "model": "A name or an adapter from `/v1/models`. Left out, it is the server's own model.",
    "request_id": "The id for the log and the response. The `X-Request-Id` header wins over it.",
    "priority": "With `--scheduling-policy priority`, a lower number goes first and is preempted last.",
    "cache_salt": "A secret that keeps tenants apart: only requests with the same salt share cached prompts.",
    "truncate_prompt_tokens": "Cuts the prompt to this many tokens. -1 keeps as many as leave room for the answer.",
    "truncation_side": "The end of the prompt that `truncate_prompt_tokens` cuts off.",
    "add_special_tokens": "Lets the tokenizer add tokens such as BOS. A chat template writes its own.",
    "skip_reading_prefix_cache": "Computes the whole prompt, and takes none of it from the local cache or a store.",
    "skip_writing_prefix_cache": "Keeps this request out of the local cache and the stores.",
}
_SAMPLING = {
    "stream": "Sends the answer as server-sent events, while it is generated.",
    "temperature": "From 0 to 2. Higher is more random, and 0 always takes the likeliest token.",
    "top_p": "Samples from the fewest tokens whose probabilities add up to this. 1 keeps all.",
    "top_k": "Samples from this many of the likeliest tokens. 0 or -1 keeps all.",
    "min_p": "From 0 to 1. Drops the tokens that are less likely than this share of the likeliest.",
    "presence_penalty": "From -2 to 2. It is subtracted from the logit of each token that the answer already has.",
    "frequency_penalty": "From -2 to 2. It is subtracted from a token's logit for each time that the answer has it.",
    "repetition_penalty": "Above 1, it discourages the tokens that the prompt or the answer has. 1 turns it off.",
    "seed": "Makes the sampling repeatable. -1 means no seed.",
    "logit_bias": "Maps a token id to a number from -100 to 100, which is added to its logit.",
    "allowed_token_ids": "The only tokens that may be generated.",
    "bad_words": "Words that the answer must not have. Their tokens are banned, so another spelling may get through.",
    "structured_outputs": "Holds the answer to one of a JSON Schema, a regex, a list of choices and a grammar.",
    "response_format": "Holds the answer to JSON, with or without a schema.",
    "n": "How many answers to generate for each prompt.",
}
_ENDING = {
    "max_tokens": "The most tokens in an answer, reasoning included. With no limit, it may fill the context.",
    "max_completion_tokens": "OpenAI's newer name for `max_tokens`. It wins if both are given.",
    "min_tokens": "No end-of-text or stop token is generated until the answer has this many tokens.",
    "stop": "The answer ends before the first of these strings that it generates.",
    "stop_token_ids": "Tokens that end the answer, besides the model's own.",
    "ignore_eos": "Goes on after the model's end-of-text token.",
}
_OUTPUT = {
    "skip_special_tokens": "Leaves special tokens out of the text. It is on by default.",
    "include_stop_str_in_output": "Keeps the stop string at the end of the text.",
    "return_token_ids": "Adds the token ids of the prompt and of each answer.",
    "prompt_logprobs": "Adds each prompt token's logprob, and this many of the likeliest tokens there. Not streamed.",
    "stream_options": "What a stream says about its usage.",
    "include_usage": "Ends the stream with a chunk that has the token counts.",
    "continuous_usage_stats": "With `include_usage`, every chunk has the counts so far.",
}
_COMPLETIONS = {
    "prompt": "The text to continue, or its token ids, or a list of either.",
    "logprobs": "Adds each token's logprob, and this many of the likeliest tokens in its place.",
    "return_tokens_as_token_ids": "Names the tokens in logprobs as `token_id:5`.",
    "echo": "Starts the text with the prompt. With `logprobs` the prompt is scored too, and `max_tokens` may be 0.",
}
_CHATS = {
    "messages": "The conversation, oldest message first. It is text only.",
    "ChatRequest.logprobs": "Adds each token's logprob.",
    "top_logprobs": "With `logprobs`, adds this many of the likeliest tokens in each place.",
    "ChatRequest.echo": "Must be false: only `/v1/completions` echoes.",
    "add_generation_prompt": "Ends the prompt with the start of the assistant's turn. It is on by default.",
    "continue_final_message": "Continues the last message, and starts no new one.",
    "documents": "Documents with a `title` and a `text`, for a chat template that takes them. Others refuse them.",
    "chat_template_kwargs": "More variables for the model's chat template, such as `enable_thinking`.",
    "tools": "The functions that the model may call. Your program runs them, and sends back their results.",
    "tool_choice": "`auto` lets the model choose, `none` forbids calls, `required` forces one. An object names tools.",
    "parallel_tool_calls": "Allows more than one call in an answer.",
    "reasoning_effort": "How much a model that reasons should do so. `none` turns its reasoning off.",
    "include_reasoning": "Returns the reasoning's text. Its tokens are generated and counted either way.",
}
_EMBEDDINGS = {
    "EmbeddingRequest.input": "The text to embed, or its token ids, or a list of either.",
    "encoding_format": "A list of numbers, or the base64 of little-endian float32 values.",
    "dimensions": "Cuts the vector to this length, for a model that was trained for it.",
    "pooling_type": "The last token's state, or the mean over all tokens. The default is the checkpoint's.",
    "use_activation": "Scales the vector to length 1. The default is the checkpoint's.",
    "normalize": "Another name for `use_activation`, which wins if both are given.",
}
_RESPONSES = {
    "ResponsesRequest.input": "A user's message, or the conversation as a list of items. It is text only.",
    "instructions": "The system prompt. A response that continues this one does not inherit it.",
    "previous_response_id": "A stored response to continue. It must have had the same `cache_salt`.",
    "store": "Keeps the response in the server's memory, for `previous_response_id`, until it is evicted.",
    "max_output_tokens": _ENDING["max_tokens"],
    "ResponsesRequest.reasoning": "How the model reasons.",
    "effort": _CHATS["reasoning_effort"],
    "Reasoning.mode": "Only `standard` is supported.",
    "ResponsesRequest.text": "The form of the answer's text.",
    "TextConfig.format": _SAMPLING["response_format"],
    "TextConfig.verbosity": "Only `medium` is supported.",
    "include": "It has no effect, as the reasoning is always included. Asking for logprobs is refused.",
    "metadata": "Your own labels, which the response repeats.",
}
_MESSAGES = {
    "MessagesRequest.messages": _CHATS["messages"] + " A final message from the assistant is continued.",
    "InputMessage.role": "Who wrote the message.",
    "InputMessage.content": "A text, or a list of blocks.",
    "InputMessage.tool_calls": "Refused: calls are `tool_use` blocks in this API.",
    "clear_at": "For a system message. With `next_user_message`, it is left out once a user's message follows it.",
    "InputMessage.output_config": "For a system message. Its `effort` replaces the request's, and the latest counts.",
    "system": "The system prompt, as a text or as text blocks.",
    "stop_sequences": _ENDING["stop"],
    "MessagesRequest.tool_choice": "Whether the model must call a tool, and which.",
    "MessagesToolChoice.type": "`auto` lets the model choose, `any` forces a call, and `tool` forces one of `name`.",
    "MessagesToolChoice.name": "The tool to call, if `type` is `tool`.",
    "disable_parallel_tool_use": "Allows at most one call in an answer.",
    "thinking": "Whether the model reasons first. `budget_tokens` is not enforced: only `max_tokens` limits it.",
    "Thinking.type": "`adaptive` leaves it to the model's default.",
    "Thinking.display": "With `omitted`, a thought's text is empty, and is encoded in its block's `signature`.",
    "output_config": "The effort for the answer, and its format.",
    "OutputConfig.format": "Holds the answer to a JSON Schema.",
    "output_format": "The older place of `output_config.format`. It wins if both are given.",
    "OutputFormat.type": "Always `json_schema`.",
    "OutputFormat.schema": "The JSON Schema that the answer must match.",
    "context_management": "Ways to shorten the conversation.",
    "edits": "Only `clear_thinking` edits are accepted. The chat template decides which earlier thoughts are shown.",
}
_OTHER_ROUTES = {
    "TokenizeRequest.prompt": "The text to tokenize. Send either this or `messages`.",
    "return_token_strs": "Adds each token's name in the vocabulary.",
    "tokens": "The token ids to turn into text.",
    "lora_name": "The adapter's name, which requests give as their `model`.",
    "lora_path": "A folder on the server, or a name on the hub.",
    "load_inplace": "Replaces an adapter that has this name.",
    "ResetRequest.cache_salt": "Erases only this salt, here and in the stores. Without it, the local cache is emptied.",
    "reset_running_requests": "Without a salt, preempts the running requests first. They then resume.",
    "reset_external": "Without a salt, also empties `mem://`. Other stores are never emptied.",
}

DESCRIPTIONS = {
    **_GENERAL,
    **_SAMPLING,
    **_ENDING,
    **_OUTPUT,
    **_COMPLETIONS,
    **_CHATS,
    **_EMBEDDINGS,
    **_RESPONSES,
    **_MESSAGES,
    **_OTHER_ROUTES,
}
