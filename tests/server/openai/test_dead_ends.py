"""A request whose own constraints fail in the middle of an answer is the client's fault, not the server's."""

import pytest

A, B = 67, 68  # the tiny model's ids


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_outputs": {"regex": "aab"}, "allowed_token_ids": [A]}, "no token is left"),
        ({"bad_words": ["aaa"], "allowed_token_ids": [A]}, "no token is left"),
        (
            {"bad_words": ["aa"], "allowed_token_ids": [A, B], "stop_token_ids": [B], "min_tokens": 5},
            "no token is left",
        ),
        ({"structured_outputs": {"regex": "xyz" + "a?" * 2000}}, "the grammar failed"),
    ],
)
async def test_it_is_a_400(served, fields, message):
    response = await served.http.post("/v1/completions", json={"prompt": "Go:"} | fields)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
