"""POST /tokenize and /detokenize."""

import anyio.to_thread
import msgspec

from asyncllm.llm import AsyncLLM
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.json_writer import in_slices
from asyncllm.server.openai.chat import Chats
from asyncllm.server.openai.choices import Json
from asyncllm.server.openai.requests import DetokenizeRequest, TokenizeRequest
from asyncllm.server.openai.unsupported import OF_PROMPTS, refuse_unsupported
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import check_token_ids

DECODED_COPIES = 8  # of the text, at the peak of decoding it


async def tokenize(llm: AsyncLLM, chats: Chats, request: TokenizeRequest) -> Json:
    """A prompt may be longer than the context: clients ask in order to learn whether it fits."""
    tokenizer = llm.get_tokenizer()
    if (request.prompt is None) == (request.messages is None):
        raise VLLMValidationError("Send either prompt or messages", parameter="prompt")
    if request.prompt is None:
        tokens = await chats.render(request.as_chat())
    else:
        refuse_unsupported(msgspec.structs.asdict(request) | {"prompt": None}, OF_PROMPTS, "without messages")
        special = request.add_special_tokens is not False
        tokens = await anyio.to_thread.run_sync(tokenizer.encode, request.prompt, special)
    names = map(tokenizer.convert_ids_to_tokens, tokens) if request.return_token_strs else None
    return {"count": len(tokens), "max_model_len": llm.max_model_len, "tokens": in_slices(tokens), "token_strs": names}


async def detokenize(llm: AsyncLLM, request: DetokenizeRequest) -> Json:
    """An id that the tokenizer lacks has no text. Models pad their vocabulary, and can draw one."""
    tokenizer = llm.get_tokenizer()
    tokens = await anyio.to_thread.run_sync(check_token_ids, "tokens", request.tokens)
    # A few bytes of id can spell a hundred of text.
    spelled = await anyio.to_thread.run_sync(lambda: sum(map(len, map(tokenizer.token_bytes, tokens))))
    charge = current_charge.get()
    charge.grow_to(charge.body_size + DECODED_COPIES * spelled)
    text = await anyio.to_thread.run_sync(tokenizer.decode, tokens)
    return {"prompt": text}
