"""The routes under /v1 that OpenAI's clients call."""

import time

from starlette.types import Send

from asyncllm.chat.planner import ChatPlanner
from asyncllm.llm import AsyncLLM
from asyncllm.server.http.admission import Admission
from asyncllm.server.http.generation import GenerationRunner
from asyncllm.server.http.model_names import find_model
from asyncllm.server.http.routes import Routes
from asyncllm.server.openai.chat import prepare_chat
from asyncllm.server.openai.completions import CompletionWriter
from asyncllm.server.openai.embeddings import embed
from asyncllm.server.openai.requests import ChatRequest, CompletionRequest, EmbeddingRequest, read_prompts
from asyncllm.server.openai.responses import ChatChunk, ChatCompletion, Completion, Embeddings, ModelCard, ModelList


def add_openai_routes(
    routes: Routes, llm: AsyncLLM, planner: ChatPlanner, admission: Admission, runner: GenerationRunner
) -> None:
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
            generation, writer = await prepare_chat(llm, planner, body, model)
            return await runner.run(generation, writer, send)

    @routes.post("/v1/embeddings")
    async def embeddings(body: EmbeddingRequest, _: Send) -> Embeddings:
        """Turn each input into a vector."""
        model = find_model(llm, body.model)
        prompts = read_prompts("input", body.input, body.cache_salt)
        with admission.hold(len(prompts)):
            return await embed(llm, body, prompts, model)

    def card(name: str, root: str, parent: str | None) -> ModelCard:
        limit = llm.max_model_len
        return ModelCard(
            id=name, object="model", created=started, owned_by="asyncllm", max_model_len=limit, root=root, parent=parent
        )

    @routes.get("/v1/models")
    async def models() -> ModelList:
        """The model's names, and its adapters."""
        names = llm.served_model_names
        cards = [card(name, names[0], None) for name in names]
        cards += [card(name, one.lora_path, one.base_model_name or names[0]) for name, one in llm.loras.items()]
        return {"object": "list", "data": cards}
