"""POST /tokenize and /detokenize."""

from typing import TypedDict

import anyio.to_thread
import msgspec
from starlette.types import Send

from asyncllm.llm import AsyncLLM
from asyncllm.server.api.chats import ChatService
from asyncllm.server.api.unsupported import OF_PROMPTS, refuse_unsupported
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.budget import current_charge
from asyncllm.server.http.json_writer import LazyList, in_slices
from asyncllm.server.http.model_names import find_model
from asyncllm.server.http.routes import Routes
from asyncllm.server.openai.chat_input import read_chat_input
from asyncllm.server.openai.requests import DetokenizeRequest, TokenizeRequest
from asyncllm.types.errors import VLLMValidationError
from asyncllm.types.sampling_params import check_token_ids

DECODED_COPIES = 8  # of the text, at the peak of decoding it


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: LazyList[int]
    token_strs: LazyList[str] | None


class Detokenized(TypedDict):
    prompt: str


def add_tokenizer_routes(routes: Routes, chats: ChatService, admission: Admission) -> None:
    llm = chats.llm

    @routes.post("/tokenize")
    async def tokenize(body: TokenizeRequest, _: Send) -> Tokenized:
        """The token ids of a prompt or of a chat."""
        find_model(llm, body.model)
        with admission.hold(1):
            return await _tokenize(chats, body)

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeRequest, _: Send) -> Detokenized:
        """The text of token ids."""
        find_model(llm, body.model)
        with admission.hold(1):
            return await _detokenize(llm, body)


async def _tokenize(chats: ChatService, request: TokenizeRequest) -> Tokenized:
    """A prompt may be longer than the context: clients ask in order to learn whether it fits."""
    llm = chats.llm
    if (request.prompt is None) == (request.messages is None):
        raise VLLMValidationError("Send either prompt or messages", parameter="prompt")
    if request.prompt is None:
        as_chat = request.as_chat()
        tokens = await chats.render(as_chat, await read_chat_input(as_chat))
    else:
        refuse_unsupported(msgspec.structs.asdict(request) | {"prompt": None}, OF_PROMPTS, "without messages")
        special = request.add_special_tokens is not False
        tokens = await anyio.to_thread.run_sync(llm.tokenizer.encode, request.prompt, special)
    names = map(llm.tokenizer.convert_ids_to_tokens, tokens) if request.return_token_strs else None
    return {"count": len(tokens), "max_model_len": llm.max_model_len, "tokens": in_slices(tokens), "token_strs": names}


async def _detokenize(llm: AsyncLLM, request: DetokenizeRequest) -> Detokenized:
    """An id that the tokenizer lacks has no text. It is no error: a model with a padded vocabulary can sample it."""
    tokens = await anyio.to_thread.run_sync(check_token_ids, "tokens", request.tokens)
    # The text can be far larger than the request, so it is charged before it is made.
    spelled = await anyio.to_thread.run_sync(lambda: sum(map(len, map(llm.tokenizer.token_bytes, tokens))))
    charge = current_charge.get()
    charge.grow_to(charge.body_size + DECODED_COPIES * spelled)
    text = await anyio.to_thread.run_sync(llm.tokenizer.decode, tokens)
    return {"prompt": text}
