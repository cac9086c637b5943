import json
from itertools import takewhile

import pytest

from asyncllm.replicas.routing import PIECE_BYTES, RoutingFields

LONG = "Follow the rules. " * 3000


def shared_bytes(*bodies):
    texts = [RoutingFields.read(json.dumps(body).encode()).text() for body in bodies]
    return PIECE_BYTES * len([*takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False))])


@pytest.mark.parametrize(
    ("preamble", "conversation"),
    [("tools", "messages"), ("system", "messages"), ("instructions", "input"), ("tools", "input")],
)
def test_the_router_sees_the_tools_the_system_prompt_and_the_conversation_behind_them(preamble, conversation):
    body = {conversation: LONG, preamble: LONG}
    assert shared_bytes(body, body | {preamble: f"Other. {LONG}"}) == 0
    assert shared_bytes(body, body | {conversation: "Other."}) == pytest.approx(len(LONG), abs=PIECE_BYTES)
    assert shared_bytes(body, body | {conversation: f"{LONG} More."}) == pytest.approx(2 * len(LONG), abs=PIECE_BYTES)


def test_a_billing_line_does_not_part_requests_but_a_model_or_a_salt_does():
    first, second = (
        {"system": [{"text": f"x-anthropic-billing-header: cch={number};"}, {"text": LONG}]} for number in (1, 22)
    )
    assert shared_bytes(first, second) > len(LONG)
    assert shared_bytes(first, first | {"model": "a"}) == shared_bytes(first, first | {"cache_salt": "a"}) == 0
