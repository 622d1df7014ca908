"""Reasoning, calls and schemas, as each official client puts a stream together."""

import json

import anthropic
import ollama
import openai
import pytest
from dialects import CHAT, DIALECTS, Question, Text, events, joined

from .wire import ENDLESS, chat, message, post

HELLO = message("user", "Hello")
SCHEMA = {
    "type": "object",
    "properties": {"code": {"enum": ["007"]}},
    "required": ["code"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "dial", "parameters": SCHEMA}}]
STRICT = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.path)
def test_a_stream_has_the_text_of_the_whole_answer(http, dialect):
    question = Question("Be brief.", "Hello", 3, 40)
    whole = dialect.whole_text(post(http, dialect.path, dialect.body(question, stream=False)))
    lines = http.post(dialect.path, json=dialect.body(question, stream=True)).content.splitlines()
    assert joined(map(dialect.event_text, events(lines))) == whole != Text()


def test_chat_completions_reason_within_a_budget_and_then_call(url):
    client = openai.OpenAI(base_url=f"{url}/v1", **STRICT).chat.completions
    request = {"model": "any", "messages": [HELLO], "seed": 1, "max_tokens": 300, "tools": TOOLS}
    request |= {"tool_choice": "required", "parallel_tool_calls": False, **ENDLESS}
    request["extra_body"] = {"reasoning_budget": 10}
    whole = client.create(**request)
    with client.stream(stream_options={"include_usage": True}, **request) as stream:
        streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        (choice,) = answer.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.id) == (
            "tool_calls",
            whole.choices[0].message.tool_calls[0].id,
        )
        assert json.loads(call.function.arguments) == {"code": "007"}
        assert choice.message.reasoning_content == whole.choices[0].message.reasoning_content != ""
        assert 10 <= answer.usage.completion_tokens_details.reasoning_tokens < 20
        assert answer.usage.total_tokens == whole.usage.total_tokens


def test_responses_have_a_reasoning_item_that_can_be_sent_back_sealed(url):
    client = openai.OpenAI(base_url=f"{url}/v1", **STRICT).responses
    tools = [{"type": "function", "name": "dial", "parameters": SCHEMA}]
    request = {"model": "any", "tools": tools, "tool_choice": {"type": "function", "name": "dial"}}
    request |= {"include": ["reasoning.encrypted_content"], "max_output_tokens": 300}
    request["extra_body"] = {"reasoning_budget": 10, "seed": 1, **ENDLESS}
    with client.stream(input=[HELLO], **request) as stream:
        reasoning, call = stream.get_final_response().output
    assert reasoning.content == client.create(input=[HELLO], **request).output[0].content
    assert json.loads(call.arguments) == {"code": "007"}

    def tokens(**fields):
        items = [HELLO, {"type": "reasoning", "summary": [], **fields}, call.to_dict()]
        return client.create(input=items, **request).usage.input_tokens

    plain = tokens(content=[part.to_dict() for part in reasoning.content])
    assert tokens(encrypted_content=reasoning.encrypted_content) == plain > tokens()


def test_messages_think_only_when_asked(url):
    client = anthropic.Anthropic(base_url=url, **STRICT).messages
    request = {"model": "any", "messages": [HELLO], "max_tokens": 300, "extra_body": {"seed": 1}}
    request["tools"] = [{"name": "dial", "input_schema": SCHEMA}]
    request["tool_choice"] = {"type": "tool", "name": "dial"}
    assert [block.type for block in client.create(**request).content] == ["tool_use"]
    request["thinking"] = {"type": "enabled", "budget_tokens": 10}
    with client.stream(**request) as stream:
        streamed = stream.get_final_message()
    thinking, call = streamed.content
    assert (streamed.stop_reason, call.input) == ("tool_use", {"code": "007"})
    assert thinking.thinking == client.create(**request).content[0].thinking != ""


def test_ollama_thinks_unless_told_not_to(url):
    request = {"model": "any", "messages": [HELLO], "options": {"seed": 1, "num_predict": 5}}
    thinking = ollama.Client(url).chat(**request).message
    direct = ollama.Client(url).chat(think=False, **request).message
    assert thinking.thinking and not thinking.content
    assert direct.content and not direct.thinking


def test_a_schema_starts_after_the_reasoning(http):
    output = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    fields = {"reasoning_effort": None, "reasoning_budget": 10, "response_format": output}
    answer = chat(http, HELLO, max_tokens=300, **fields)["choices"][0]["message"]
    assert answer["reasoning_content"] and json.loads(answer["content"]) == {"code": "007"}


def test_half_a_call_is_not_sent(http):
    (choice,) = chat(http, HELLO, tools=TOOLS, tool_choice="required", max_tokens=25)["choices"]
    assert choice["finish_reason"] == "length"
    assert "tool_calls" not in choice["message"] and not choice["message"]["content"]


@pytest.mark.parametrize("token", [295, 297])
def test_each_stop_token_ends_the_answer(http, token):
    (choice,) = chat(http, HELLO, logit_bias={token: 100})["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("stop", "")


def test_no_part_of_a_stop_string_is_streamed(http):
    output = {"type": "json_schema", "json_schema": {"schema": {"const": "é€😀 stop here"}}}
    body = {"messages": [HELLO], "stream": True, "stop": "stop h", "response_format": output}
    lines = http.post(CHAT.path, json=body | {"reasoning_effort": "none"}).content.splitlines()
    assert joined(map(CHAT.event_text, events(lines))).content.lstrip() == '"é€😀 '
