"""A chat with gpt-oss, through its real template and with the end tokens that its published files list."""

import json
import shutil

from tests.architectures.cases import CASES
from tests.architectures.harness import TOKENS, seed_weights
from tests.chat.templates import real_templates
from tests.chat.tools.models import Family
from tests.chat.tools.test_real_formats import HARMONY, TOOLS
from tests.chat.tools.test_server import END, chat, favouring, summary
from tests.server.conftest import serving


def write_gpt_oss(folder, family):
    from transformers import GptOssConfig, GptOssForCausalLM

    ends = {"eos_token_id": family.token("<|return|>"), "vocab_size": TOKENS["vocab_size"] + len(HARMONY)}
    model = GptOssForCausalLM(GptOssConfig(**CASES["gpt-oss-20b"].config | ends))
    seed_weights(model)
    model.save_pretrained(folder / "model")
    shutil.copytree(folder / "model", family.write(folder), dirs_exist_ok=True)
    listed = [family.token("<|return|>"), 0, family.token("<|call|>")]
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "eos_token_id": listed}))
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "<|return|>"}))
    return folder


async def test_it_thinks_calls_and_answers_and_only_a_call_or_a_return_ends_its_turn(tmp_path):
    family = Family(real_templates()["gptoss"], HARMONY)
    end, call, finished = map(family.token, ("<|end|>", "<|call|>", "<|return|>"))
    async with serving(write_gpt_oss(tmp_path, family)) as served:
        # "c" and "f" choose the channels commentary and final.
        biases = {END: -100, end: 100, call: 100} | favouring(served, c=50, Z=50)
        choice = await chat(served, tools=TOOLS, tool_choice="required", logit_bias=biases)
        (made,) = choice.message.tool_calls
        assert (made.function.name, choice.finish_reason) == ("weather", "tool_calls")
        assert "city" in json.loads(made.function.arguments)

        biases = {END: -100, end: 90, finished: 100} | favouring(served, f=50)
        choice = await chat(served, structured_outputs={"choice": ["yes"]}, logit_bias=biases)
        assert summary(choice)[1:] == ("yes", [], "stop")

        assert (await chat(served, logit_bias={end: 100}, max_tokens=3)).finish_reason == "length"
        choice = await chat(served, logit_bias={finished: 100})
        assert (choice.finish_reason, "<|" in (choice.message.content or "")) == ("stop", False)
