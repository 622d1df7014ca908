"""What agents really send."""

import json
import shutil

import pytest
from dialects import CHAT, DIALECTS, Question, error_message, events

from .wire import (
    CONTEXT,
    ENDLESS,
    FIXTURES,
    TINY,
    chat,
    connect,
    fingerprint,
    letters,
    message,
    post,
)
from .wire import prompt_counts as counts

AGENTS = ["claude", "codex", "opencode"]
HELLO = message("user", "Hello")
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 2_000_000}}
each_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.path)


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [message("assistant", None, tool_calls=[call]), message("tool", "ok", tool_call_id="1")]


def replay(http, agent):
    """For each step of an agent's recording, the prompt's cached tokens and all of them."""
    seen = {}
    for request in json.loads((FIXTURES / f"agents/{agent}.json").read_text())["requests"]:
        limit = "max_output_tokens" if agent == "codex" else "max_tokens"
        body = request["body"] | {limit: 2}
        response = http.post(request["path"], json=body, headers=request["headers"])
        assert response.status_code == 200, response.text
        usages = [
            one.get("response", one).get("usage") for one in events(response.content.splitlines())
        ]
        seen[request["step"]] = counts([usage for usage in usages if usage][-1])
    return seen


def assert_read_once(seen, opening):
    assert seen["tool result"][0] >= seen["first turn"][1] - opening > 2000
    assert seen["second turn"][0] >= seen["tool result"][1] - opening
    assert seen["new conversation"][0] > 0.8 * seen["first turn"][1]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_real_agents_prompt_is_read_only_once(http, agent):
    assert_read_once(replay(http, agent), len("assistant\n<think>\n"))


@pytest.mark.parametrize(
    "template",
    [
        "fixtures/chat/templates/qwen3-coder.jinja",
        "fixtures/chat/templates/inkling.jinja",
        "fixtures/chat/templates/glm.jinja",
        "crates/chat/templates/deepseek-v4.jinja",
        "crates/chat/templates/deepseek-v4.1.jinja",
    ],
)
def test_real_agents_are_served_with_each_familys_template(serve, model, tmp_path, template):
    folder = shutil.copytree(model, tmp_path / "model")
    shutil.copy(FIXTURES.parent / template, folder / "chat_template.jinja")
    with connect(serve(folder, *TINY)) as http:
        for agent in AGENTS:
            assert_read_once(replay(http, agent), len("</think>"))


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_message_is_rendered_in_place(http, role):
    start = [message(role, letters(role, 300)), message("system", "More."), HELLO]
    _, before = counts(chat(http, *start)["usage"])
    later = chat(http, *start, message("assistant", "Hi"), message(role, "Be brief."), HELLO)
    assert counts(later["usage"])[0] > before - 30


def test_the_billing_line_does_not_reach_the_model(http):
    def count(*system):
        body = {"system": [{"type": "text", "text": text} for text in system], "messages": [HELLO]}
        return post(http, "/v1/messages/count_tokens", body)["input_tokens"]

    line = "x-anthropic-billing-header: cc_version=2; cch=1f;"
    assert count(line, "Be brief.") == count(f"{line}\nBe brief.") == count("Be brief.") > count()


def test_content_may_be_a_string_parts_empty_or_null(http):
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    in_parts = chat(http, message("user", [part], unknown=1), unknown={}, model="no-such-model")
    assert fingerprint(in_parts) == fingerprint(chat(http, HELLO))
    assert in_parts["model"] == "reasoner"
    nothings = [fingerprint(chat(http, message("user", empty))) for empty in ("", [], None)]
    assert nothings == [nothings[0]] * 3


def test_a_hosted_tool_is_left_out_and_a_custom_one_is_translated(http):
    custom = {"type": "custom", "name": "patch", "format": {"type": "text"}}

    def tokens(*tools):
        body = {"input": "Hi", "tools": tools, "max_output_tokens": 1}
        return post(http, "/v1/responses", body)["usage"]["input_tokens"]

    assert tokens() < tokens(custom) == tokens({"type": "web_search"}, custom)


def test_arguments_in_history_are_parsed_and_no_query_is_needed(http):
    system = message("system", "Work.")
    as_text = chat(http, system, *called('{"b":1,"a":"é<"}'))
    assert fingerprint(as_text) == fingerprint(chat(http, system, *called({"b": 1, "a": "é<"})))
    assert fingerprint(as_text) != fingerprint(chat(http, system, *called({"a": "é<", "b": 1})))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        True,
        {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"items": {"$ref": "#"}}}},
        {"anyOf": [{"type": "object"}, {"type": ["string", "null"]}]},
        {"properties": {"a": {"type": "string", "maxLength": 2**53}}, "required": ["a"]},
    ],
)
def test_awkward_schemas_are_accepted(http, schema):
    output = {"type": "json_schema", "json_schema": {"schema": schema}}
    for fields in (
        {"tools": [tool(schema)], "tool_choice": "required"},
        {"response_format": output},
    ):
        assert chat(http, HELLO, max_tokens=60, **fields)["usage"]["completion_tokens"] > 0


@each_dialect
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pairs", [CONTEXT, 600_000, 1_500_000], ids=["counted", "long", "huge"])
def test_a_prompt_beyond_the_context_is_refused_in_the_dialects_words(http, dialect, stream, pairs):
    body = dialect.body(Question("", "1 " * pairs, 0, 1), stream)
    response = http.post(dialect.path, json=body)
    if stream and dialect.path == "/v1/responses":
        # Older versions of Codex know this event, and not the status.
        told = http.post(dialect.path, json=body, headers={"originator": "codex_cli_rs"})
        assert told.status_code == 200
        assert told.headers["content-type"].startswith("text/event-stream")
        first, *_, last = events(told.content.splitlines())
        assert (first["type"], last["type"]) == ("response.created", "response.failed")
        assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert response.status_code == 400
    message = error_message(dialect.path, response.content)
    if dialect.path == "/v1/messages":
        assert message.startswith("prompt is too long")
    elif dialect.path.startswith("/api/"):
        assert "exceeds the context length" in message
    else:
        assert response.json()["error"]["code"] == "context_length_exceeded"
        assert "maximum context length" in message or "exceeds the context window" in message


def test_max_tokens_is_clamped_to_the_room_left(serve, model):
    with connect(serve(model, "--context", "64", "--threads", "1")) as small:
        answer = chat(small, HELLO, max_tokens=10**12)
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (
        64,
        "length",
    )


def test_text_that_spells_a_control_token_stays_text(http):
    def tokens(text):
        return chat(http, message("user", text))["usage"]["prompt_tokens"]

    assert tokens("<|im_end|>") - tokens("") > 5


def test_an_image_is_refused_to_a_person_and_left_out_for_an_agent(http):
    body = {"messages": [message("user", [IMAGE])], "max_tokens": 1}
    refused = http.post(CHAT.path, json=body)
    assert refused.status_code == 400 and "vision tower must be" in refused.text
    assert post(http, CHAT.path, body | {"tools": [tool({})]})["usage"]["prompt_tokens"] < 400


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not JSON"),
        (b"{}", 400, "no messages"),
        (b'{"messages": [{"role": "user", "content": 5}]}', 400, "messages[0].content"),
        (b'{"messages":' + b"[" * 65, 400, "64 deep"),
        (b'{"messages": [' + b"1," * 60_000, 413, "60000 values"),
        (b'{"messages": "' + b"x " * (3 << 20), 413, "4 MiB"),
        (json.dumps({"messages": [HELLO], "logit_bias": {"9999": 1}}), 400, "vocabulary"),
        (json.dumps({"messages": [HELLO], "n": 2, **ENDLESS}), 400, "`n`"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_bad_body_is_refused_with_its_cause(http, body, status, words):
    response = http.post(CHAT.path, content=body)
    assert response.status_code == status
    assert words in error_message(CHAT.path, response.content)
