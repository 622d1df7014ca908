"""Tool arguments that stream, from a scripted model."""

import json

import pytest
import scripted
from dialects import CHAT, events

from .wire import TINY, message, post

LINES = [f'line {number} é \\"quoted\\" {"word " * 30}\\n' for number in range(3)]
TEXT = json.loads(f'"{"".join(LINES)}"')
ARGUMENTS = json.dumps({"input": TEXT}, separators=(",", ":"), ensure_ascii=False)
START = '<tool_call>\n{"name": "write", "arguments": {"input": "'
RULES = [
    # The comma is a slip.
    scripted.Rule("whole", (START, *LINES, '",}}\n</tool_call>')),
    scripted.Rule("broken", (START + TEXT[:8] * 30, 'say "hi""}}\n</tool_call>')),
    scripted.Rule("twice", (START + TEXT[:8] * 31, '", "input": "other"}}\n</tool_call>')),
]
SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TOOLS = {
    CHAT.path: {"type": "function", "function": {"name": "write", "parameters": SCHEMA}},
    RESPONSES: {"type": "function", "name": "write", "parameters": SCHEMA},
    MESSAGES: {"name": "write", "input_schema": SCHEMA},
}
# What tells a client that it may run the call.
ENDS = {
    CHAT.path: '"finish_reason":"tool_calls"',
    RESPONSES: ".done",
    MESSAGES: "content_block_stop",
}


@pytest.fixture(scope="module")
def url(serve, tmp_path_factory):
    return serve(scripted.write(tmp_path_factory.mktemp("calls") / "model", RULES), *TINY)


def body(path, words, **fields):
    asked = {"input" if path == RESPONSES else "messages": [message("user", words)]}
    return asked | {"tools": [TOOLS.get(path, TOOLS[CHAT.path])], "temperature": 0} | fields


def stream(http, path, words, **fields):
    """The stream's text, its events, and the pieces of arguments in them."""
    response = http.post(path, json=body(path, words, stream=True, **fields))
    received, pieces = list(events(response.content.splitlines())), []
    for event in received:
        if event.get("type", "").endswith(("arguments.delta", "input.delta")):
            pieces.append(event["delta"])
        elif event.get("type") == "content_block_delta":
            pieces.append(event["delta"]["partial_json"])
        for choice in event.get("choices", []):
            pieces += [
                call["function"]["arguments"] for call in choice["delta"].get("tool_calls", [])
            ]
    return response.text, received, pieces


@pytest.mark.parametrize("path", TOOLS)
def test_the_pieces_join_to_the_arguments_of_the_unstreamed_answer(http, path):
    text, _, pieces = stream(http, path, "whole")
    assert len(pieces) > 1 and "".join(pieces) == ARGUMENTS and ENDS[path] in text
    whole = http.post(path, json=body(path, "whole")).text
    assert (ARGUMENTS if path == MESSAGES else json.dumps(ARGUMENTS, ensure_ascii=False)) in whole


def test_a_custom_tool_gets_its_text_in_pieces(http):
    _, received, pieces = stream(
        http, RESPONSES, "whole", tools=[{"type": "custom", "name": "write"}]
    )
    assert pieces[0] and "".join(pieces) == TEXT == received[-1]["response"]["output"][0]["input"]


@pytest.mark.parametrize(
    ("path", "reason"),
    [(CHAT.path, '"length"'), (RESPONSES, '"max_output_tokens"}'), (MESSAGES, '"max_tokens"')],
)
def test_a_call_that_the_limit_cuts_short_is_never_closed(http, path, reason):
    text, received, pieces = stream(http, path, "whole", max_tokens=3)
    assert pieces and ARGUMENTS.startswith("".join(pieces)) and not pieces[-1].endswith("}")
    assert reason in text and ENDS[path] not in text
    whole = http.post(path, json=body(path, "whole", max_tokens=3)).text
    assert reason in whole and "call_" not in whole + json.dumps(received[-1])


@pytest.mark.parametrize("path", TOOLS)
@pytest.mark.parametrize("words", ["broken", "twice"])
def test_a_call_that_does_not_end_as_it_began_fails_its_stream(http, path, words):
    text, received, pieces = stream(http, path, words)
    assert pieces and "broken tool call" in json.dumps(received[-1]) and ENDS[path] not in text


def test_ollama_gets_a_call_whole_and_a_broken_one_as_text(http):
    _, received, _ = stream(http, "/api/chat", "whole")
    whole = post(http, "/api/chat", body("/api/chat", "whole", stream=False))["message"]
    assert received[0]["message"]["tool_calls"][0]["function"]["arguments"] == {"input": TEXT}
    assert whole["tool_calls"][0]["function"]["arguments"] == {"input": TEXT}
    assert stream(http, "/api/chat", "broken")[1][-1]["done_reason"] == "stop"
