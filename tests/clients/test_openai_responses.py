"""/v1/responses, through the `openai` package."""

import json

import openai
import pytest
from questions import (
    CAPITAL,
    FOLLOW_UP,
    FORECAST,
    MODEL,
    SYSTEM,
    TOO_LONG,
    WEATHER,
    WEATHER_TOOL,
    Place,
    user,
)

GREEDY = {"model": MODEL, "temperature": 0, "max_output_tokens": 40}
TOOLS = [{"type": "function", **WEATHER_TOOL}]


@pytest.fixture(scope="module")
def answer(openai_client):
    return openai_client.responses.create(instructions=SYSTEM, input=CAPITAL, **GREEDY)


def test_a_question_is_answered_with_usage(answer):
    assert answer.status == "completed"
    assert "Paris" in answer.output_text
    assert 0 < answer.usage.output_tokens < answer.usage.input_tokens
    assert answer.usage.total_tokens == answer.usage.input_tokens + answer.usage.output_tokens


def test_a_stream_adds_up_to_the_same_answer(openai_client, answer):
    with openai_client.responses.stream(instructions=SYSTEM, input=CAPITAL, **GREEDY) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == streamed.output_text == answer.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert streamed.usage.total_tokens == answer.usage.total_tokens


def test_output_items_are_accepted_as_input_and_are_cached(openai_client, answer):
    history = [user(CAPITAL), *answer.output, user(FOLLOW_UP)]
    second = openai_client.responses.create(instructions=SYSTEM, input=history, **GREEDY)
    assert "Rome" in second.output_text
    cached = second.usage.input_tokens_details.cached_tokens
    assert answer.usage.input_tokens <= cached < second.usage.input_tokens


def test_a_tool_is_called_and_its_result_is_used(openai_client):
    history = [user(WEATHER)]
    with openai_client.responses.stream(input=history, tools=TOOLS, **GREEDY) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.name) == ("function_call", "get_weather")
    assert json.loads(call.arguments) == {"city": "Paris"}

    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}]
    assert "17" in openai_client.responses.create(input=history, tools=TOOLS, **GREEDY).output_text


def test_an_answer_follows_a_schema(openai_client):
    parsed = openai_client.responses.parse(
        instructions=SYSTEM, input=CAPITAL, text_format=Place, **GREEDY
    )
    assert parsed.output_parsed == Place(city="Paris", continent="Europe")


def test_an_answer_that_the_limit_cut_short_is_incomplete(openai_client):
    cut = openai_client.responses.create(
        instructions=SYSTEM, input=CAPITAL, **GREEDY | {"max_output_tokens": 2}
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_prompt_beyond_the_context_has_the_code_that_agents_compact_on(openai_client):
    with pytest.raises(openai.BadRequestError) as raised:
        openai_client.responses.create(input=TOO_LONG, **GREEDY)
    assert raised.value.code == "context_length_exceeded"


def test_a_stored_response_is_continued_read_and_deleted(openai_client):
    responses = openai_client.responses
    first = responses.create(instructions=SYSTEM, input=CAPITAL, **GREEDY)
    follow_up = {"instructions": SYSTEM, "input": FOLLOW_UP, "previous_response_id": first.id}
    assert "Rome" in responses.create(**follow_up, **GREEDY).output_text
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    with pytest.raises(openai.BadRequestError) as raised:
        responses.create(**follow_up, **GREEDY)
    assert raised.value.code == "previous_response_not_found"
