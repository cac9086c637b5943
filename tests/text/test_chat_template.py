import pytest
from transformers import AutoTokenizer

from asyncllm.text.chat_template import ChatTemplate
from asyncllm.text.tokenizer import Tokenizer
from asyncllm.types.errors import StartupError, VLLMValidationError
from tests.text.conftest import write_sentencepiece_tokenizer

CHAT = [
    {"role": "system", "content": "Be <brief>."},
    {"role": "user", "content": "é猫 {{ 1 + 1 }}"},
    {"role": "assistant", "content": "It is "},
]
RICH_TEMPLATE = """{{ bos_token }}{{ strftime_now('%Y') | length }}{{ mood }}
{% for message in messages %}
    {% if message.role == 'system' %}{{ message | tojson }}{% continue %}{% endif %}
    {% generation %}{{ message['content'] | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is none and add_generation_prompt %}go{% endif %}
"""


def assert_same_ids(folder, **options):
    ids = Tokenizer.load(folder).apply_chat_template(CHAT, **options)
    assert ids == AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, return_dict=False, **options)
    return ids


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": True}, {"continue_final_message": True}], ids=str)
def test_ids_are_those_of_transformers_with_one_bos(real_folder, tmp_path, options):
    assert_same_ids(real_folder, **options)
    ids = assert_same_ids(write_sentencepiece_tokenizer(tmp_path, chat_template=RICH_TEMPLATE), mood="b", **options)
    assert ids.count(1) == 1


@pytest.mark.parametrize(
    ("in_file", "in_config", "used"),
    [("a", None, "a"), (None, "b", "b"), ("a", "b", "a"), (None, [{"name": "default", "template": "c"}], "c")],
)
def test_the_template_is_found_where_transformers_finds_it(tmp_path, in_file, in_config, used):
    write_sentencepiece_tokenizer(tmp_path, chat_template=in_config)
    if in_file:
        (tmp_path / "chat_template.jinja").write_text(in_file)
    assert Tokenizer.load(tmp_path).decode(assert_same_ids(tmp_path)) == used


@pytest.mark.parametrize(("in_config", "used"), [(None, "a"), ("b", "b")])
def test_the_image_processors_template_serves_if_the_tokenizer_has_none(tmp_path, in_config, used):
    write_sentencepiece_tokenizer(tmp_path, chat_template=in_config)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "a"}')
    assert Tokenizer.load(tmp_path).apply_chat_template(CHAT, tokenize=False) == used


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"chat_template": 1}'])
def test_a_damaged_file_of_the_image_processors_template_is_named(tmp_path, text):
    write_sentencepiece_tokenizer(tmp_path, chat_template=None)
    (tmp_path / "chat_template.json").write_text(text)
    with pytest.raises(StartupError, match=r"chat_template\.json"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(("template", "error"), [(None, "no chat template"), ("{% if %}", "template failed")])
def test_without_a_usable_template_only_chat_fails(tmp_path, template, error):
    tokenizer = Tokenizer.load(write_sentencepiece_tokenizer(tmp_path, chat_template=template))
    with pytest.raises(VLLMValidationError, match=error):
        tokenizer.apply_chat_template(CHAT)
    assert tokenizer.decode(tokenizer.encode("a b")) == "<s> a b"


def test_the_flag_takes_a_template_or_a_file(real_folder, tmp_path):
    template = "{{ messages | length }}" + "." * 5000
    (tmp_path / "mine.jinja").write_text(template)
    for given in (template, str(tmp_path / "mine.jinja")):
        assert Tokenizer.load(real_folder, given).apply_chat_template(CHAT, tokenize=False) == "3" + "." * 5000
    for given, error in (("typo.jinja", "neither a file"), ("{% if %}", "line 1")):
        with pytest.raises(StartupError, match=error):
            Tokenizer.load(real_folder, given)


def test_text_parts_are_all_kept_in_every_role(byte_level):
    def as_parts(*extra):
        return [m | {"content": [{"type": "text", "text": text} for text in (m["content"], *extra)]} for m in CHAT]

    assert byte_level.apply_chat_template(as_parts()) == byte_level.apply_chat_template(CHAT)
    joined = [message | {"content": message["content"] + "\nmore"} for message in CHAT]
    assert byte_level.apply_chat_template(as_parts("more")) == byte_level.apply_chat_template(joined)


def test_a_template_that_loops_over_parts_gets_parts():
    template = ChatTemplate(
        "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
    )
    assert template.render([{"role": "user", "content": "ab"}]) == "[ab]"


@pytest.mark.parametrize(
    "messages",
    [
        [],
        "hello",
        ["hello"],
        [{"content": "no role"}],
        [{"role": "user", "content": 5}],
        [{"role": "user", "content": [{"type": "text"}]}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    ],
)
def test_bad_messages_are_refused(byte_level, messages):
    with pytest.raises(VLLMValidationError) as raised:
        byte_level.apply_chat_template(messages)
    assert raised.value.parameter == "messages"


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_errors_are_the_callers(source, error):
    with pytest.raises(VLLMValidationError, match=error):
        ChatTemplate(source).render(CHAT)
