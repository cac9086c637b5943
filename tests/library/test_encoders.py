"""Tiny bidirectional models and classifiers, against `transformers` and sentence-transformers."""

import asyncio
import inspect
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from asyncllm import LLM, AsyncLLM, EngineGenerateError, PoolingParams, StartupError, VLLMValidationError
from asyncllm.models.families import ENCODERS as FAMILIES
from asyncllm.models.fields import CONFIG_FIELDS
from tests.encoders import ENCODERS, TEXTS, add_modules, run_transformers, vectors, write_encoder
from tests.engine.helpers import metric
from tests.models.test_fields import LOOKED_UP, READ, declared, found, unclassed
from tests.oracle import random_prompt
from tests.worker.test_startup import edit_config

QUIET = {"use_tqdm": False}
REDUCTIONS = {"MEAN": lambda x: x.mean(0), "MAX": lambda x: x.amax(0), "CLS": lambda x: x[0], "LAST": lambda x: x[-1]}
BIDIRECTIONAL = ["llama", "qwen3", "mistral", "gemma2", "gpt2", "phi4 mini"]


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=3e-5, rtol=0)


def edit_weights(folder, change):
    weights = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("name", [*ENCODERS, *BIDIRECTIONAL])
def test_each_pooling_agrees_with_transformers(tmp_path, name):
    folder = write_encoder(tmp_path, name, **{} if name in ENCODERS else {"is_causal": False})
    states = [run_transformers(folder, text).last_hidden_state[0] for text in TEXTS]
    with LLM(str(folder), device="cpu") as llm:
        for pooling_type, reduce in REDUCTIONS.items():
            params = PoolingParams(pooling_type=pooling_type, use_activation=False)
            assert_close(vectors(llm.embed(TEXTS, pooling_params=params, **QUIET)), torch.stack([*map(reduce, states)]))
        assert_close(
            llm.embed(TEXTS[1], **QUIET)[0].outputs.data, torch.nn.functional.normalize(states[1].mean(0), dim=0)
        )


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}, {"dtype": "bfloat16"}])
def test_the_same_bits_alone_or_in_any_batch(encoder, settings):
    prompts = [random_prompt(length, length) for length in (300, 1, 2, 15, 16, 17, 257, 40, 320, *range(3, 40, 4))]
    with LLM(str(encoder), device="cpu", **settings) as llm:
        alone = vectors([llm.embed(prompt, **QUIET)[0] for prompt in prompts])
        assert torch.equal(vectors(llm.embed(prompts, **QUIET)), alone)
    for limits in ({"max_num_batched_tokens": 4096}, {"max_num_batched_tokens": 20, "max_num_seqs": 3}):
        with LLM(str(encoder), device="cpu", **settings, **limits) as llm:
            assert torch.equal(vectors(llm.embed(prompts[::-1], **QUIET)).flip(0), alone)


def test_the_reference_back_end_agrees(encoder):
    with LLM(str(encoder), device="cpu") as native, LLM(str(encoder), device="cpu", backend="reference") as plain:
        assert_close(vectors(plain.embed(TEXTS, **QUIET)), vectors(native.embed(TEXTS, **QUIET)))


async def test_texts_share_steps_with_no_padding_and_generate_nothing(encoder):
    async with AsyncLLM(str(encoder), device="cpu") as llm:
        await asyncio.gather(*(collect(llm.encode(random_prompt(seed, 5 + seed % 3))) for seed in range(60)))
        assert (metric(llm, "vllm:iteration_tokens_total_count"), metric(llm, "vllm:iteration_tokens_total_sum")) == (
            1,
            360,
        )
        assert (metric(llm, "vllm:prompt_tokens_total"), metric(llm, "vllm:generation_tokens_total")) == (360, 0)


async def collect(stream):
    return [output async for output in stream]


async def test_an_aborted_text_yields_nothing_and_the_others_go_on(encoder):
    async with AsyncLLM(str(encoder), device="cpu", max_num_seqs=1) as llm:
        tasks = [asyncio.create_task(collect(llm.encode([5] * 300, None, str(index)))) for index in range(5)]
        while not llm._core.scheduler.running:
            await asyncio.sleep(0)
        await llm.abort(["0", "3"])  # one is in a step, and one waits
        assert [len(outputs) for outputs in await asyncio.gather(*tasks)] == [0, 1, 1, 0, 1]
        assert (metric(llm, "vllm:num_requests_running"), metric(llm, "vllm:num_requests_waiting")) == (0, 0)


async def test_a_text_whose_states_are_not_finite_fails_alone(tmp_path):
    def poison(weights):
        weights["embeddings.word_embeddings.weight"][7] = torch.nan
        return weights

    edit_weights(folder := write_encoder(tmp_path), poison)
    async with AsyncLLM(str(folder), device="cpu") as llm:
        (alone,) = await collect(llm.encode([5, 6]))
        streams = [llm.encode(prompt) for prompt in ([5, 7] * 9, [5, 6])]
        failed, (beside,) = await asyncio.gather(*map(collect, streams), return_exceptions=True)
        (after,) = await collect(llm.encode([5, 6]))  # in the scratch that the NaN was in
    assert isinstance(failed, EngineGenerateError)
    assert torch.equal(beside.outputs.data, alone.outputs.data)
    assert torch.equal(after.outputs.data, alone.outputs.data)


@pytest.mark.parametrize("name", [*ENCODERS, "llama", "qwen3", "gemma2", "gpt2"])
def test_a_score_head_agrees_with_transformers(tmp_path, name):
    folder = write_encoder(tmp_path, name, labels=["relevant"])
    documents = [*TEXTS[:3], "It ends in padding<|endoftext|>"]
    logits = torch.cat([run_transformers(folder, "Why?", document).logits for document in documents])
    with LLM(str(folder), device="cpu") as llm:
        assert_close(vectors(llm.score("Why?", documents, **QUIET)), logits.sigmoid())
        raw = llm.score(["Why?"] * 4, documents, pooling_params=PoolingParams(use_activation=False), **QUIET)
        assert_close(vectors(raw), logits)
        for call in (llm.generate, llm.embed):
            with pytest.raises(VLLMValidationError, match=r"it is a classifier. It can classify .* and score"):
                call("a", **QUIET)


@pytest.mark.parametrize(
    ("settings", "activate"),
    [
        ({}, lambda logits: logits.softmax(-1)),
        ({"problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"problem_type": "regression"}, torch.clone),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, torch.clone),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}, torch.sigmoid),
    ],
)
def test_a_classifiers_activation_is_the_checkpoints(tmp_path, settings, activate):
    folder = write_encoder(tmp_path, labels=["no", "maybe", "yes"], **settings)
    with LLM(str(folder), device="cpu") as llm:
        assert_close(vectors(llm.classify(TEXTS[1], **QUIET)), activate(run_transformers(folder, TEXTS[1]).logits))
        with pytest.raises(VLLMValidationError, match="its head has 3 labels"):
            llm.score("a", "b", **QUIET)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_is_cut_as_transformers_cuts_it(reranker, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(reranker, truncation_side=side)
    texts = ["abcdefghijklmnopqrstuvwxyz"[:length] for length in (1, 4, 5, 6, 11, 26)]
    pairs = [(query, document.upper()) for query in texts for document in texts]
    with LLM(str(reranker), device="cpu") as llm:
        for most in (13, 14):
            cut = {"truncate_prompt_tokens": most, "tokenization_kwargs": {"truncation_side": side}}
            outputs = llm.score(*zip(*pairs, strict=True), **cut, **QUIET)
            wanted = [tokenizer(*pair, truncation=True, max_length=most).input_ids for pair in pairs]
            assert [output.prompt_token_ids for output in outputs] == wanted
        with pytest.raises(VLLMValidationError, match=r"403 tokens.* 320 tokens"):
            llm.score("a" * 200, "b" * 200, **QUIET)


def test_a_rerankers_template_frames_the_pair_and_survives_truncation(tmp_path):
    template = "{% for m in messages %}{{ {'query': 'Q:', 'document': ' D:'}[m.role] + m.content }}{% endfor %} Yes?"
    with LLM(str(write_encoder(tmp_path, "qwen3", labels=["yes"])), device="cpu", chat_template=template) as llm:
        for most, text in {None: "Q:why D:because Yes?", 17: "Q:why D:beca Yes?"}.items():
            (output,) = llm.score("why", "because", truncate_prompt_tokens=most, **QUIET)
            assert llm.get_tokenizer().decode(output.prompt_token_ids) == text


@pytest.mark.parametrize(
    ("pooling", "kinds", "files"),
    [
        ({"pooling_mode": "cls"}, ["Normalize"], {}),
        ({"pooling_mode": "max"}, [], {"sentence_bert_config": {"max_seq_length": 24, "do_lower_case": True}}),
        ({"pooling_mode": "mean"}, [], {}),
        ({"pooling_mode": "mean", "include_prompt": False}, ["Normalize"], {}),
        ({"pooling_mode": "cls", "include_prompt": False}, [], {}),
    ],
)
def test_pooling_prompts_and_length_follow_sentence_transformers(tmp_path, pooling, kinds, files):
    prompts = {"prompts": {"query": "Ask: ", "document": "Text: "}, "default_prompt_name": "document"}
    files = {"config_sentence_transformers": prompts, "sentence_bert_config": {"max_seq_length": 99}} | files
    folder = add_modules(write_encoder(tmp_path), pooling, *kinds, **files)
    reference = SentenceTransformer(str(folder), device="cpu")
    with LLM(str(folder), device="cpu") as llm:
        for name in (None, "query"):
            outputs = llm.embed(
                TEXTS, pooling_params=PoolingParams(prompt_name=name), truncate_prompt_tokens=-1, **QUIET
            )
            assert_close(vectors(outputs), reference.encode(TEXTS, prompt_name=name, convert_to_tensor=True))
        with pytest.raises(VLLMValidationError, match=f"288 tokens.* {reference.max_seq_length} tokens"):
            llm.embed(TEXTS[3], **QUIET)
        with pytest.raises(
            VLLMValidationError, match=r"prompt_name must be one of the model's prompts \(query, document"
        ):
            llm.embed("a", pooling_params=PoolingParams(prompt_name="passage"), **QUIET)


def padded(folder, **settings):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pad_token": "<|endoftext|>"} | settings))
    return str(folder)


def test_a_decoder_that_was_saved_with_its_chat_template_embeds_texts_as_messages(tmp_path):
    reference = SentenceTransformer(padded(write_encoder(tmp_path / "plain", "qwen3")), prompts={"query": "Find it"})
    reference.max_seq_length = 80
    reference.save(saved := str(tmp_path / "saved"), create_model_card=False)
    with LLM(saved, device="cpu") as llm:
        for name in (None, "query"):
            outputs = llm.embed(
                TEXTS, pooling_params=PoolingParams(prompt_name=name), truncate_prompt_tokens=80, **QUIET
            )
            assert llm.get_tokenizer().decode(outputs[0].prompt_token_ids).endswith("user\na<|im_end|>\n")
            assert_close(vectors(outputs), reference.encode(TEXTS, prompt_name=name, convert_to_tensor=True))


def test_a_templated_rerankers_prompt_is_its_system_message(tmp_path):
    template = "{% for m in messages %}{{ {'system': 'I:', 'query': ' Q:', 'document': ' D:'}[m.role] + m.content }}"
    plain = padded(write_encoder(tmp_path / "plain", "qwen3", labels=["yes"]), chat_template=template + "{% endfor %}")
    reference = CrossEncoder(plain, prompts={"query": "Find it"}, default_prompt_name="query")
    reference.save(saved := str(tmp_path / "saved"), create_model_card=False)
    with LLM(saved, device="cpu") as llm:
        (output,) = llm.score("why", "because", **QUIET)
        assert llm.get_tokenizer().decode(output.prompt_token_ids) == "I:Find it Q:why D:because"
    assert_close(output.outputs.data, reference.predict([("why", "because")], convert_to_tensor=True))


def test_a_checkpoint_for_masked_words_with_tensorflows_names_embeds(encoder, tmp_path):
    def rename(name):
        return "bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    folder = edit_config(write_encoder(tmp_path), architectures=["BertForMaskedLM"])
    edit_weights(folder, lambda weights: {rename(name): one for name, one in weights.items()})
    with LLM(str(folder), device="cpu") as old, LLM(str(encoder), device="cpu") as new:
        assert torch.equal(vectors(old.embed(TEXTS, **QUIET)), vectors(new.embed(TEXTS, **QUIET)))


@pytest.mark.parametrize(
    "setting", [{"kv_store": "mem://"}, {"enable_lora": True}, {"kv_cache_dtype": "int8"}, {"max_model_len": 321}]
)
def test_a_setting_that_an_encoder_cannot_honour_is_refused(encoder, setting):
    with pytest.raises(StartupError, match=next(iter(setting))):
        LLM(str(encoder), **setting)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"architectures": ["BertForTokenClassification"]}, "'BertForTokenClassification' is not supported"),
        ({"sentence_transformers": {"activation_fn": "own.Sigmoid"}}, "own.Sigmoid"),
        ({"id2label": ["a"]}, "id2label"),
    ],
)
def test_what_would_compute_something_else_is_refused(reranker, tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((reranker / "config.json").read_text()) | changes))
    with pytest.raises(StartupError, match=message):
        LLM(str(tmp_path))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_every_field_of_an_encoder_is_classed(architecture):
    model = getattr(transformers, architecture)
    code = inspect.getmodule(model)
    names = declared(model.config_class) | found(READ, code) | found(LOOKED_UP, code)
    assert unclassed(names, CONFIG_FIELDS | FAMILIES[architecture].fields) == []
