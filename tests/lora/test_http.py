import asyncio
import json

import openai
import pytest

from tests.server.conftest import serving

KEY = {"Authorization": "Bearer key"}


async def logprobs(served, model):
    answer = await served.client.completions.create(model=model, prompt="Hello", temperature=0, logprobs=0)
    assert answer.model == model
    return answer.choices[0].logprobs.token_logprobs


async def test_model_picks_the_adapter(tiny_model, folders):
    modules = [f"a={folders[0]}", json.dumps({"name": "b", "path": folders[1]})]
    async with serving(tiny_model, enable_lora=True, lora_modules=modules) as served:
        cards = [(card.id, card.parent) for card in (await served.client.models.list()).data]
        assert cards == [("tiny", None), ("alias", None), ("a", "tiny"), ("b", "tiny")]
        answers = set()
        for model in ("tiny", "a", "b"):
            chat = await served.client.chat.completions.create(
                model=model, messages=[{"role": "user", "content": "Hi"}], max_tokens=1, temperature=0, logprobs=True
            )
            vector = (await served.client.embeddings.create(model=model, input="Hi")).data[0].embedding
            answers |= {chat.choices[0].logprobs.content[0].logprob, vector[0], (await logprobs(served, model))[0]}
        assert len(answers) == 9
        assert 'vllm:lora_requests_info{max_lora="1"' in (await served.http.get("/metrics")).text
        for route in ("load", "unload"):
            body = {"lora_name": "a", "lora_path": folders[2]}
            assert (await served.http.post(f"/v1/{route}_lora_adapter", json=body)).status_code == 404


async def test_loading_and_unloading(tiny_model, folders):
    async with serving(tiny_model, {"allow_lora_updates": True, "api_keys": ["key"]}, enable_lora=True) as served:

        async def post(route, name, path=None, headers=KEY, **more):
            body = {"lora_name": name, "lora_path": path, **more}
            return (await served.http.post(f"/v1/{route}_lora_adapter", json=body, headers=headers)).status_code

        assert await post("load", "a", folders[0], {}) == await post("unload", "a", headers={}) == 401
        assert await asyncio.gather(post("load", "a", folders[0]), post("load", "b", folders[1])) == [200, 200]
        first = await logprobs(served, "a")
        for name, path in (("a", folders[1]), ("tiny", folders[1]), ("c", "/absent"), ("c", None), ("", folders[1])):
            assert await post("load", name, path) == 400
        assert await post("load", "a", "/absent", load_inplace=True) == 400
        assert await logprobs(served, "a") == first
        assert await post("load", "a", folders[1], load_inplace=True) == 200
        assert await logprobs(served, "a") == await logprobs(served, "b") != first
        assert (await post("unload", "a"), await post("unload", "a")) == (200, 404)
        with pytest.raises(openai.NotFoundError):
            await logprobs(served, "a")
