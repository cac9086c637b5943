"""The routes under /v1 that OpenAI's clients call."""

import time

from starlette.types import Send

from asyncllm.server.api.chats import ChatService
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.model_names import find_model
from asyncllm.server.http.routes import Routes
from asyncllm.server.openai.bodies import ChatChunk, ChatCompletion, Completion, Embeddings, ModelCard, ModelList
from asyncllm.server.openai.chat import answer_chat
from asyncllm.server.openai.completions import CompletionWriter
from asyncllm.server.openai.embeddings import embed
from asyncllm.server.openai.requests import ChatRequest, CompletionRequest, EmbeddingRequest, read_prompts


def add_openai_routes(routes: Routes, chats: ChatService, admission: Admission) -> None:
    llm, runner = chats.llm, chats.runner
    started = int(time.time())

    @routes.post("/v1/completions", event_type=Completion)
    async def completions(body: CompletionRequest, send: Send) -> Completion | None:
        """Continue a prompt, or each of several."""
        writer = CompletionWriter(llm, body, find_model(llm, body.model))
        with admission.hold(len(writer.generation.prompts) * body.n):
            return await runner.run(writer.generation, writer, send)

    @routes.post("/v1/chat/completions", event_type=ChatChunk)
    async def chat_completions(body: ChatRequest, send: Send) -> ChatCompletion | None:
        """Write the assistant's next message."""
        model = find_model(llm, body.model)
        with admission.hold(body.n):
            return await answer_chat(chats, body, model, send)

    @routes.post("/v1/embeddings")
    async def embeddings(body: EmbeddingRequest, _: Send) -> Embeddings:
        """Turn each input into a vector."""
        model = find_model(llm, body.model)
        prompts = read_prompts("input", body.input, body.cache_salt)
        with admission.hold(len(prompts)):
            return await embed(llm, body, prompts, model)

    def card(name: str) -> ModelCard:
        adapter, base = find_model(llm, name).adapter, llm.served_model_names[0]
        root, parent = (adapter.lora_path, adapter.base_model_name or base) if adapter else (base, None)
        limit = llm.max_model_len
        return ModelCard(
            id=name, object="model", created=started, owned_by="asyncllm", max_model_len=limit, root=root, parent=parent
        )

    @routes.get("/v1/models")
    async def models() -> ModelList:
        """The model's names, and its adapters."""
        return {"object": "list", "data": [*map(card, [*llm.served_model_names, *llm.loras])]}

    @routes.get("/v1/models/{model:path}")  # a name may have slashes
    async def one_model(model: str) -> ModelCard:
        """One of the model's names, or an adapter."""
        return card(find_model(llm, model).name)
