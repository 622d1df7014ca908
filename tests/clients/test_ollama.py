"""Ollama's routes, through the `ollama` package."""

import httpx
import ollama
import pytest
from questions import (
    CAPITAL,
    CONTEXT,
    FORECAST,
    MODEL,
    SYSTEM,
    TOO_LONG,
    WEATHER,
    WEATHER_TOOL,
    Place,
    conversation,
    user,
)

GREEDY = {"model": MODEL, "options": {"temperature": 0, "num_predict": 40}}
TOOLS = [{"type": "function", "function": WEATHER_TOOL}]


@pytest.fixture(scope="module")
def answer(ollama_client):
    return ollama_client.chat(messages=conversation(CAPITAL), **GREEDY)


def test_the_loaded_model_is_listed_shown_and_running(ollama_client, granite):
    (listed,) = ollama_client.list().models
    (running,) = ollama_client.ps().models
    assert "granite" in listed.model
    assert (running.model, running.context_length) == (listed.model, CONTEXT)
    shown = ollama_client.show(listed.model)
    assert (
        shown.capabilities == ["completion", "tools", "insert"] and shown.details == listed.details
    )
    # As Hugging Face counts them.
    assert shown.modelinfo["general.parameter_count"] == 1_334_628_352
    assert (listed.details.parameter_size, listed.details.quantization_level) == ("1.3B", "BF16")
    version = httpx.get(f"{granite}/api/version").json()["version"]
    assert [part.isdigit() for part in version.split(".")] == [True] * 3


def test_a_question_is_answered_with_counts(answer):
    assert "Paris" in answer.message.content
    assert (answer.done, answer.done_reason) == (True, "stop")
    assert answer.prompt_eval_count > 0
    assert answer.eval_count > 0
    assert 0 < answer.eval_duration <= answer.total_duration


def test_a_stream_adds_up_to_the_same_answer(ollama_client, answer):
    parts = list(ollama_client.chat(messages=conversation(CAPITAL), stream=True, **GREEDY))
    assert "".join(part.message.content for part in parts) == answer.message.content
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert parts[-1].eval_count == answer.eval_count


def test_generate_uses_the_template_unless_it_is_raw(ollama_client, answer):
    parts = ollama_client.generate(system=SYSTEM, prompt=CAPITAL, stream=True, **GREEDY)
    assert "".join(part.response for part in parts) == answer.message.content
    options = {"temperature": 0, "num_predict": 3}
    raw = ollama_client.generate(MODEL, "1, 2, 3, 4,", raw=True, options=options)
    assert (raw.response, raw.done_reason) == (" 5,", "length")


def test_a_gap_is_filled_as_after_granites_own_markers(ollama_client):
    options = {"temperature": 0, "num_predict": 4}
    middle = ollama_client.generate(MODEL, "def add(a, b):", suffix="\n", options=options)
    spelled = "<fim_prefix>def add(a, b):<fim_suffix>\n<fim_middle>"
    raw = ollama_client.generate(MODEL, spelled, raw=True, options=options)
    assert (middle.response, middle.prompt_eval_count) == (raw.response, raw.prompt_eval_count)


def test_a_tool_is_called_and_its_result_is_used(ollama_client):
    messages = [user(WEATHER)]
    first = ollama_client.chat(messages=messages, tools=TOOLS, **GREEDY)
    (call,) = first.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Paris"})

    messages += [first.message, {"role": "tool", "tool_name": "get_weather", "content": FORECAST}]
    assert "17" in ollama_client.chat(messages=messages, tools=TOOLS, **GREEDY).message.content


def test_an_answer_follows_a_schema(ollama_client):
    schema = Place.model_json_schema()
    text = ollama_client.chat(messages=conversation(CAPITAL), format=schema, **GREEDY)
    place = Place.model_validate_json(text.message.content)
    assert place == Place(city="Paris", continent="Europe")


def test_a_prompt_beyond_the_context_is_refused_and_not_cut(ollama_client):
    with pytest.raises(ollama.ResponseError, match=str(CONTEXT)) as raised:
        ollama_client.chat(messages=[user(TOO_LONG)], **GREEDY)
    assert raised.value.status_code == 400
