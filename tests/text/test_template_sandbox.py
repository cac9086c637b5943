import enum
from collections import OrderedDict
from dataclasses import dataclass

import jinja2
import numpy as np
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from asyncllm.text.chat_template import ChatTemplate
from asyncllm.text.template_sandbox import SANDBOX
from asyncllm.types.errors import VLLMValidationError

CHAT = [{"role": "user", "content": "a"}]


def theirs(source, **variables):
    return render_jinja_template([CHAT], chat_template=source, **variables)[0][0]


@pytest.mark.parametrize(
    "source",
    [
        "{{ dict.update(messages[0], role='b') }}",
        "{{ dict.get(messages[0], 'role') }}",
        "{{ namespace(_hidden=1) }}",
        "{{ namespace({'__html__': 1}) }}",
        "{% set ns = namespace() %}{% set ns._hidden = 1 %}",
        "{{ 1 | tojson(default=range) }}",
    ],
)
def test_what_transformers_forbids_is_forbidden(source):
    with pytest.raises((jinja2.TemplateError, TypeError)):
        theirs(source)
    with pytest.raises(VLLMValidationError, match="template failed"):
        ChatTemplate(source).render(CHAT)


def test_a_template_is_offered_nothing_that_transformers_withholds():
    environment = _compile_jinja_template("").environment
    for table in ("globals", "filters", "tests"):
        assert getattr(SANDBOX, table).keys() == getattr(environment, table).keys()
    replaced = {
        name for name, value in environment.globals.items() if value is not jinja2.Environment().globals.get(name)
    }
    assert all(SANDBOX.globals[name] is not jinja2.Environment().globals.get(name) for name in replaced)


class Mood(enum.StrEnum):
    CALM = "calm"


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    "source",
    [
        "{{ dict([('a', 1)], b=2) }}{{ dict.fromkeys('ab', 0) }}",
        "{% set ns = namespace({'a': 1}, self=2) %}{% set ns.a = 3 %}{{ ns.a }}{{ ns.self }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ {'b': 'é', 'a': 1} | tojson(false, 1, sort_keys=true) }}",
        "{{ given }}{{ given[0].name is defined }}{{ given[1].move_to_end is defined }}",
    ],
)
def test_ordinary_uses_render_as_in_transformers(source):
    given = [Mood.CALM, OrderedDict(a=Point(1)), np.bool_(False), np.float32(0.5), np.int64(3)]
    assert ChatTemplate(source).render(CHAT, given=given) == theirs(source, given=given)


@pytest.mark.parametrize("holder", ["path", "messages[0].path", "tools[0].path"])
def test_no_method_of_a_callers_object_can_be_reached(tmp_path, holder):
    path = tmp_path / "written"
    messages, variables = [CHAT[0] | {"path": path}], {"path": path, "tools": [{"path": path}]}
    with pytest.raises(VLLMValidationError, match="not JSON data"):
        ChatTemplate(f"{{{{ {holder}.touch() }}}}").render(messages, **variables)
    assert not path.exists()
    assert ChatTemplate("{{ messages[0].content }}").render(messages, **variables) == "a"
