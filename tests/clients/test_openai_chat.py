"""/v1/chat/completions, /v1/completions and /v1/models, through the `openai` package."""

import json
import math

import openai
import pytest
from questions import (
    CAPITAL,
    FOLLOW_UP,
    FORECAST,
    MODEL,
    TOO_LONG,
    WEATHER,
    WEATHER_TOOL,
    Place,
    conversation,
    user,
)

GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 40}
TOOLS = [{"type": "function", "function": WEATHER_TOOL}]


@pytest.fixture(scope="module")
def answer(openai_client):
    return openai_client.chat.completions.create(messages=conversation(CAPITAL), **GREEDY)


def test_the_loaded_model_is_listed(openai_client):
    (model,) = openai_client.models.list()
    assert "granite" in model.id


def test_a_question_is_answered_with_usage(answer):
    (choice,) = answer.choices
    assert "Paris" in choice.message.content
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    usage = answer.usage
    assert 0 < usage.completion_tokens < usage.prompt_tokens
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_a_stream_adds_up_to_the_same_answer(openai_client, answer):
    with openai_client.chat.completions.stream(
        messages=conversation(CAPITAL), stream_options={"include_usage": True}, **GREEDY
    ) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion()
    assert len(deltas) > 1
    assert streamed.choices[0].message.content == answer.choices[0].message.content
    assert streamed.usage.total_tokens == answer.usage.total_tokens


def test_cached_tokens_are_part_of_the_prompt_tokens(openai_client, answer):
    messages = [*conversation(CAPITAL), answer.choices[0].message, user(FOLLOW_UP)]
    second = openai_client.chat.completions.create(messages=messages, **GREEDY)
    assert "Rome" in second.choices[0].message.content
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert answer.usage.prompt_tokens <= cached < second.usage.prompt_tokens


def test_a_tool_is_called_and_its_result_is_used(openai_client):
    messages = [user(WEATHER)]
    with openai_client.chat.completions.stream(messages=messages, tools=TOOLS, **GREEDY) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": FORECAST}]
    final = openai_client.chat.completions.create(messages=messages, tools=TOOLS, **GREEDY)
    assert "17" in final.choices[0].message.content


def test_a_named_tool_is_called_although_the_question_does_not_need_it(openai_client):
    named = {"type": "function", "function": {"name": "get_weather"}}
    forced = openai_client.chat.completions.create(
        messages=[user("Say hello.")],
        tools=TOOLS,
        tool_choice=named,
        parallel_tool_calls=False,
        **GREEDY,
    )
    (call,) = forced.choices[0].message.tool_calls
    assert isinstance(json.loads(call.function.arguments)["city"], str)


def test_an_answer_follows_a_schema(openai_client):
    parsed = openai_client.chat.completions.parse(
        messages=conversation(CAPITAL), response_format=Place, **GREEDY
    )
    assert parsed.choices[0].message.parsed == Place(city="Paris", continent="Europe")


def test_a_stop_string_is_left_out(openai_client, answer):
    stopped = openai_client.chat.completions.create(
        messages=conversation(CAPITAL), stop=["ris"], **GREEDY
    )
    expected = answer.choices[0].message.content.partition("ris")[0]
    assert stopped.choices[0].message.content == expected


def test_logprobs_spell_an_answer_that_the_limit_cut_short(openai_client):
    (choice,) = openai_client.chat.completions.create(
        messages=conversation(CAPITAL), logprobs=True, top_logprobs=3, **GREEDY | {"max_tokens": 3}
    ).choices
    tokens = choice.logprobs.content
    assert (choice.finish_reason, len(tokens)) == ("length", 3)
    assert "".join(token.token for token in tokens) == choice.message.content
    for token in tokens:
        assert token.top_logprobs[0].token == token.token
        assert 0.3 < sum(math.exp(other.logprob) for other in token.top_logprobs) <= 1.001


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_has_the_code_that_agents_compact_on(openai_client, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        openai_client.chat.completions.create(messages=[user(TOO_LONG)], stream=stream, **GREEDY)
    assert raised.value.code == "context_length_exceeded"


def test_a_bad_field_is_named(openai_client):
    with pytest.raises(openai.BadRequestError, match="temperature") as raised:
        openai_client.chat.completions.create(model=MODEL, messages=[user("Hi")], temperature=-1)
    assert raised.value.type == "invalid_request_error"


def test_plain_text_is_continued_streamed_or_not(openai_client):
    request = GREEDY | {"prompt": "The capital of France is", "max_tokens": 4}
    whole = openai_client.completions.create(**request)
    assert "Paris" in whole.choices[0].text
    assert whole.usage.completion_tokens <= 4
    # The package's type demands a finish reason in every chunk, which no stream can give.
    with openai_client.completions.with_streaming_response.create(stream=True, **request) as stream:
        data = [line[6:] for line in stream.iter_lines() if line.startswith("data: ")]
    assert data.pop() == "[DONE]"
    choices = [choice for chunk in data for choice in json.loads(chunk)["choices"]]
    assert "".join(choice["text"] for choice in choices) == whole.choices[0].text
    assert choices[-1]["finish_reason"] == whole.choices[0].finish_reason
