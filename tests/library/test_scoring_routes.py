import pytest
import torch

from asyncllm.server.openapi.examples import BODIES
from tests.encoders import run_transformers, write_encoder
from tests.server.conftest import serving

QUERY, DOCUMENTS = "Why?", ["Salt.", "Rivers carry it.", "No idea", "Größe"]
PAIRS = {"query": QUERY, "documents": DOCUMENTS}


@pytest.fixture(scope="module")
def scores(reranker):
    return [float(run_transformers(reranker, QUERY, document).logits.sigmoid()) for document in DOCUMENTS]


async def answer(served, route, **body):
    response = await served.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


async def refusal(served, route, **body):
    response = await served.http.post(route, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


async def test_rerank_orders_the_documents_on_each_route(reranker, scores):
    order = sorted(range(4), key=scores.__getitem__, reverse=True)
    ranked = [{"index": at, "relevance_score": pytest.approx(scores[at], abs=1e-5)} for at in order]
    async with serving(reranker, device="cpu") as served:
        for route in ("/v1/rerank", "/rerank", "/v2/rerank"):
            body = await answer(served, route, model="alias", **PAIRS)
            assert body["results"] == [one | {"document": {"text": DOCUMENTS[one["index"]]}} for one in ranked]
            assert (body["model"], body["usage"]["total_tokens"]) == ("alias", 4 * 7 + len("".join(DOCUMENTS).encode()))
        objects = [{"text": text} for text in DOCUMENTS]
        best = await answer(served, "/rerank", query=QUERY, documents=objects, top_n=2, return_documents=False)
        assert best["results"] == ranked[:2]
        assert (await answer(served, "/rerank", query=QUERY, documents=[]))["results"] == []


async def test_score_takes_each_of_vllms_spellings(reranker, scores):
    wanted = [{"index": at, "object": "score", "score": pytest.approx(one, abs=1e-5)} for at, one in enumerate(scores)]
    async with serving(reranker, device="cpu") as served:
        for first, second in [
            ("queries", "documents"),
            ("queries", "items"),
            ("text_1", "text_2"),
            ("data_1", "data_2"),
        ]:
            assert (await answer(served, "/score", **{first: QUERY, second: DOCUMENTS}))["data"] == wanted
        assert (await answer(served, "/v1/score", text_1=[QUERY] * 4, text_2=DOCUMENTS))["data"] == wanted
        assert (await answer(served, "/score", text_1=QUERY, text_2=DOCUMENTS[0]))["data"] == wanted[:1]
        assert "as many as the 4 documents" in await refusal(served, "/score", text_1=["a", "b"], text_2=DOCUMENTS)
        assert "exactly one of documents" in await refusal(served, "/score", text_1="a", text_2="b", documents="c")


async def test_classify_names_the_best_label(tmp_path):
    folder = write_encoder(tmp_path, "roberta", labels=(labels := ["no", "maybe", "yes"]))
    async with serving(folder, device="cpu") as served:
        data = (await answer(served, "/classify", input=DOCUMENTS))["data"]
        assert "It can classify (/classify)" in await refusal(served, "/rerank", **PAIRS)
    for index, (got, text) in enumerate(zip(data, DOCUMENTS, strict=True)):
        probs = run_transformers(folder, text).logits[0].softmax(0)
        close = pytest.approx(probs.tolist(), abs=1e-5)
        assert got == {"index": index, "label": labels[probs.argmax()], "probs": close, "num_classes": 3}


async def test_a_long_text_is_refused_with_the_numbers_unless_it_may_be_cut(reranker):
    async with serving(reranker, device="cpu") as served:
        long = {"query": QUERY, "documents": ["short", "a" * 400]}
        assert "407 tokens, but this model's maximum context length is 320" in await refusal(served, "/rerank", **long)
        assert (await answer(served, "/rerank", **long, truncate_prompt_tokens=-1))["usage"]["total_tokens"] == 12 + 320
        repeated = {"query": "a" * 20_000, "documents": ["b"] * 1000, "truncate_prompt_tokens": -1}
        assert "the request has 20001000 characters" in await refusal(served, "/rerank", **repeated)
        assert "use truncate_prompt_tokens" in await refusal(served, "/v2/rerank", **long, max_tokens_per_doc=9)
        assert "unknown field" in await refusal(served, "/rerank", query="a", documents=[{"text": "a", "title": "b"}])


async def test_a_model_that_is_asked_for_what_it_lacks_says_what_it_can_do(encoder, tiny_model):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    generating = {"/v1/completions": {"prompt": "Hi", "stream": True}, "/v1/chat/completions": chat}
    generating |= {"/v1/messages": chat, "/v1/responses": {"input": "Hi"}}
    scoring = {"/v1/rerank": PAIRS, "/score": {"text_1": "a", "text_2": "b"}, "/classify": {"input": "a"}}
    async with serving(encoder, device="cpu") as served:
        for route, body in (generating | scoring).items():
            assert (await refusal(served, route, **body)).endswith("It can embed (/v1/embeddings)")
        vector = (await served.client.embeddings.create(model="tiny", input="Hi")).data[0].embedding
        wanted = torch.nn.functional.normalize(run_transformers(encoder, "Hi").last_hidden_state.mean(1))[0]
        torch.testing.assert_close(torch.tensor(vector), wanted, atol=1e-5, rtol=0)
        assert (await answer(served, "/reset_prefix_cache"))["success"]
    async with serving(tiny_model, device="cpu") as served:
        for route, body in scoring.items():
            assert "it has no score head. It can generate" in await refusal(served, route, **body)


async def test_the_examples_in_the_docs_run(reranker):
    async with serving(reranker, device="cpu") as served:
        for path in ("/v1/rerank", "/rerank", "/v2/rerank", "/score", "/v1/score", "/classify"):
            await answer(served, path, **BODIES[path])
