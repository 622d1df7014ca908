"""Responses that later requests refer to."""

import pytest
from dialects import events

from .wire import ENDLESS, message, post

PATH = "/v1/responses"
FIELDS = {"max_output_tokens": 12, "seed": 1, "reasoning": {"max_tokens": 3}, "top_logprobs": 1}
FIRST, SECOND = message("user", "First"), message("user", "Second")


def ask(http, items, **fields):
    return post(http, PATH, {"input": items} | FIELDS | ENDLESS | fields)


def fingerprint(response):
    """Equal only if the prompts were."""
    return response["usage"]["input_tokens"], [item["content"] for item in response["output"]]


@pytest.fixture
def first(http):
    response = ask(http, [FIRST], instructions="For this turn only.")
    assert [item["type"] for item in response["output"]] == ["reasoning", "message"]
    return response


def test_a_previous_response_and_references_give_the_prompt_of_the_whole_history(http, first):
    history = [FIRST, *first["output"], SECOND]
    whole = ask(http, history, instructions="New.", store=False)
    chained = ask(http, [SECOND], instructions="New.", previous_response_id=first["id"])
    assert fingerprint(chained) == fingerprint(whole)
    for kind in ({"type": "item_reference"}, {}):
        references = [{"id": item["id"]} | kind for item in first["output"]]
        referring = ask(http, [FIRST, *references, SECOND], instructions="New.")
        assert fingerprint(referring) == fingerprint(whole)

    third = ask(http, "Third", previous_response_id=chained["id"])
    history += [*chained["output"], message("user", "Third")]
    assert fingerprint(third) == fingerprint(ask(http, history))


def test_a_response_is_read_until_it_is_deleted_unless_it_was_not_stored(http, first):
    streamed = http.post(PATH, json={"input": "Hello", "stream": True} | FIELDS)
    *_, last = events(streamed.content.splitlines())
    for response in (first, last["response"]):
        assert http.get(f"{PATH}/{response['id']}").json() == response
    assert http.delete(f"{PATH}/{first['id']}").json()["deleted"]

    for gone in (first, ask(http, [FIRST], store=False)):
        for method in ("GET", "DELETE"):
            assert http.request(method, f"{PATH}/{gone['id']}").status_code == 404
        chained = http.post(PATH, json={"input": "Hello", "previous_response_id": gone["id"]})
        assert chained.json()["error"]["code"] == "previous_response_not_found"
        referring = http.post(PATH, json={"input": [{"id": gone["output"][0]["id"]}]})
        assert referring.status_code == 404 and "whole conversation" in referring.text


def test_references_cannot_multiply_a_request_beyond_a_body(http, first):
    refused = http.post(PATH, json={"input": [{"id": first["output"][1]["id"]}] * 15_000})
    assert refused.status_code == 400 and "refers to are too many" in refused.text
