"""/v1/messages and its count_tokens, through the `anthropic` package."""

import anthropic
import pytest
from questions import (
    CAPITAL,
    CONTEXT,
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

# The package has no argument for the temperature.
GREEDY = {"model": MODEL, "max_tokens": 40, "extra_body": {"temperature": 0}}
QUESTION = {"system": SYSTEM, "messages": [user(CAPITAL)]}
TOOLS = [
    {
        "name": WEATHER_TOOL["name"],
        "description": WEATHER_TOOL["description"],
        "input_schema": WEATHER_TOOL["parameters"],
    }
]


def prompt_tokens(usage) -> int:
    written = usage.cache_creation_input_tokens or 0
    return usage.input_tokens + usage.cache_read_input_tokens + written


@pytest.fixture(scope="module")
def answer(anthropic_client):
    return anthropic_client.messages.create(**QUESTION, **GREEDY)


def test_a_question_is_answered(answer):
    (block,) = answer.content
    assert "Paris" in block.text
    assert answer.stop_reason == "end_turn"


def test_a_stream_adds_up_to_the_same_answer_under_a_new_id(anthropic_client, answer):
    with anthropic_client.messages.stream(**QUESTION, **GREEDY) as stream:
        text = "".join(stream.text_stream)
        streamed = stream.get_final_message()
    assert text == streamed.content[0].text == answer.content[0].text
    assert prompt_tokens(streamed.usage) == prompt_tokens(answer.usage)
    assert streamed.usage.output_tokens == answer.usage.output_tokens > 0
    # Claude Code merges messages that share an id.
    assert streamed.id != answer.id


def test_cached_tokens_are_apart_from_the_input_tokens(anthropic_client, answer):
    messages = [user(CAPITAL), {"role": "assistant", "content": answer.content}, user(FOLLOW_UP)]
    second = anthropic_client.messages.create(system=SYSTEM, messages=messages, **GREEDY)
    count = anthropic_client.messages.count_tokens(model=MODEL, system=SYSTEM, messages=messages)
    assert "Rome" in second.content[0].text
    assert second.usage.cache_read_input_tokens >= prompt_tokens(answer.usage)
    assert prompt_tokens(second.usage) == count.input_tokens


def test_a_prompt_beyond_the_context_can_be_counted(anthropic_client):
    count = anthropic_client.messages.count_tokens(model=MODEL, messages=[user(TOO_LONG)])
    assert 2 * CONTEXT <= count.input_tokens < 2 * CONTEXT + 100


def test_a_tool_is_called_and_its_result_is_used(anthropic_client):
    messages = [user(WEATHER)]
    with anthropic_client.messages.stream(messages=messages, tools=TOOLS, **GREEDY) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert first.stop_reason == "tool_use"
    assert (call.name, call.input) == ("get_weather", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    final = anthropic_client.messages.create(messages=messages, tools=TOOLS, **GREEDY)
    assert "17" in final.content[0].text


def test_an_answer_follows_a_schema(anthropic_client):
    parsed = anthropic_client.messages.parse(output_format=Place, **QUESTION, **GREEDY)
    assert parsed.parsed_output == Place(city="Paris", continent="Europe")


def test_the_stop_reason_tells_a_stop_sequence_from_the_limit(anthropic_client):
    stopped = anthropic_client.messages.create(stop_sequences=["Paris"], **QUESTION, **GREEDY)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    cut = anthropic_client.messages.create(**QUESTION, **GREEDY | {"max_tokens": 2})
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_has_the_words_that_agents_compact_on(anthropic_client, stream):
    with pytest.raises(anthropic.BadRequestError) as raised:
        anthropic_client.messages.create(messages=[user(TOO_LONG)], stream=stream, **GREEDY)
    error = raised.value.body["error"]
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith("prompt is too long: ")


def test_a_bad_field_is_named(anthropic_client):
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].role"):
        anthropic_client.messages.create(messages=[{"role": "wizard", "content": "Hi"}], **GREEDY)
