"""Images in every dialect, through the official clients, on a tiny model with a vision tower."""

import base64
import json
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import httpx
import ollama
import openai
import pytest
from dialects import CHAT, Json, events, joined

from . import wire
from .wire import FIXTURES, connect, fingerprint, message, prompt_counts

IMAGES = FIXTURES / "images"
FLAGS = ["--backend", "cpu", "--threads", "1", "--context", "1024", "--image-tokens", "70"]
WIDE, TALL = ((IMAGES / "files" / name).read_bytes() for name in ("wide.png", "tall.png"))
# The first case shows the wide image, and then asks this.
CASE = json.loads((IMAGES / "qwen35/cases.json").read_text())["conversations"][0]
QUESTION = CASE["messages"][0]["content"][1]["text"]


def chat(http: httpx.Client, *messages: Json) -> Json:
    return wire.chat(http, *messages, logit_bias=None)


def encoded(file: bytes) -> str:
    return base64.b64encode(file).decode()


def data_url(file: bytes) -> str:
    return f"data:image/png;base64,{encoded(file)}"


def asking(url: str) -> Json:
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return message("user", parts)


@pytest.fixture(scope="module")
def url(serve: Callable[..., str]) -> str:
    return serve(IMAGES / "qwen35/hf", *FLAGS)


@pytest.fixture
def site() -> Iterator[tuple[str, list[str]]]:
    """A site of our own with one image, and the paths that it has been asked for."""
    asked: list[str] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            asked.append(self.path)
            self.send_response(200 if self.path.startswith("/wide.png") else 302)
            self.send_header("Location", "/wide.png")
            self.end_headers()
            self.wfile.write(WIDE)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def refusal(http: httpx.Client, *messages: Json) -> str:
    response = http.post(CHAT.path, json={"messages": messages, "max_tokens": 1})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_every_client_gets_the_answer_of_transformers(url):
    length, expected = len(CASE["answer"]), (len(CASE["tokens"]), CASE["text"])
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    reply = gpt.chat.completions.create(
        model="any", messages=[asking(data_url(WIDE))], max_tokens=length, temperature=0
    )
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == expected

    parts = [
        {"type": "input_image", "image_url": data_url(WIDE)},
        {"type": "input_text", "text": QUESTION},
    ]
    reply = gpt.responses.create(
        model="any", input=[message("user", parts)], max_output_tokens=length, temperature=0
    )
    assert (reply.usage.input_tokens, reply.output_text) == expected

    source = {"type": "base64", "media_type": "image/png", "data": encoded(WIDE)}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    claude = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
    asked = {"model": "any", "messages": [message("user", blocks)]}
    reply = claude.messages.create(**asked, max_tokens=length, extra_body={"temperature": 0})
    assert (claude.messages.count_tokens(**asked).input_tokens, reply.content[0].text) == expected

    client, options = ollama.Client(url), {"num_predict": length, "temperature": 0}
    reply = client.chat("any", [message("user", QUESTION, images=[WIDE])], options=options)
    assert (reply.prompt_eval_count, reply.message.content) == expected
    reply = client.generate("any", QUESTION, images=[WIDE], options=options)
    assert (reply.prompt_eval_count, reply.response) == expected
    assert "vision" in client.show("any").capabilities


def test_a_follow_up_reuses_the_image_and_another_image_does_not(http):
    later = [message("assistant", "A bird."), message("user", "Which?")]
    first = chat(http, asking(data_url(TALL)))["usage"]["prompt_tokens"]
    assert prompt_counts(chat(http, asking(data_url(TALL)), *later)["usage"])[0] >= first - 1
    assert prompt_counts(chat(http, asking(data_url(TALL + b"\0")), *later)["usage"])[0] < 10


def test_a_tools_result_shows_its_image_alike_in_each_dialect(http):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(WIDE)}
    result = {"type": "tool_result", "content": [{"type": "image", "source": source}]}
    output = [{"type": "input_image", "image_url": data_url(WIDE)}]
    bodies = {
        CHAT.path: {"messages": [message("tool", asking(data_url(WIDE))["content"][:1])]},
        "/v1/messages": {"messages": [message("user", [result])]},
        "/v1/responses": {"input": [{"type": "function_call_output", "output": output}]},
    }
    limits = {"max_tokens": 1, "max_output_tokens": 1}
    answers = [http.post(path, json=body | limits).json() for path, body in bodies.items()]
    counts = {prompt_counts(answer["usage"])[1] for answer in answers}
    assert len(counts) == 1 and counts.pop() > CASE["tokens"].count(CASE["placeholder"])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (data_url(b"GIF89a" + WIDE), "not a PNG, JPEG or WebP"),
        (data_url(WIDE[:20]), "damaged or cut short"),
        ("data:image/png;base64,????", "not in base64"),
        ("", "no data"),
    ],
    ids=["format", "header", "base64", "empty"],
)
def test_a_bad_image_is_refused_with_its_cause_and_left_out_of_a_history(http, source, words):
    assert words in refusal(http, asking(source))
    later = [message("assistant", "No."), message("user", "Well?")]
    assert chat(http, asking(source), *later)["choices"]


def test_shuffled_results_keep_their_images(http):
    calls = [{"id": name, "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    wide, tall = (
        asking(data_url(file)) | {"role": "tool", "tool_call_id": name}
        for name, file in zip("ab", (WIDE, TALL), strict=True)
    )
    caller = message("assistant", "", tool_calls=calls)
    assert fingerprint(chat(http, caller, tall, wide)) == fingerprint(
        chat(http, caller, wide, tall)
    )


def blank_png(side: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((3 * side + 1) * side), 1))
    return WIDE[:8] + header + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["is too small", "damaged or cut short"])
def test_an_image_that_cannot_be_read_becomes_a_note_in_a_history(serve, fault, stream):
    bad = asking(data_url(blank_png(8192) if "small" in fault else WIDE[:-2000]))
    later = [message("assistant", "No."), asking(data_url(TALL))]
    note = message(
        "user", f"[An image was left out: it cannot be shown to this model.]\n\n{QUESTION}"
    )
    with connect(serve(IMAGES / "qwen35/hf", *FLAGS, "--memory", "260MB")) as http:

        def answer(*messages: Json) -> str:
            body = {"messages": messages, "max_tokens": 8, "seed": 1, "stream": stream}
            response = http.post(CHAT.path, json=body)
            assert response.status_code == 200, response.text
            return joined(map(CHAT.event_text, events(response.content.splitlines()))).content

        assert answer(bad, *later) == answer(bad, *later) == answer(note, *later) != answer(*later)
        assert fault in refusal(http, bad)


def test_damage_beyond_the_header_fails_only_its_own_request(http):
    before = fingerprint(chat(http, asking(data_url(WIDE))))
    assert "damaged or cut short" in refusal(http, asking(data_url(WIDE[:-2000])))
    assert fingerprint(chat(http, asking(data_url(WIDE)))) == before


def test_a_url_is_fetched_only_from_an_allowed_host(http, serve, site):
    address, asked = site
    assert "--allow-image-host" in refusal(http, asking(f"{address}/wide.png"))
    with connect(serve(IMAGES / "qwen35/hf", *FLAGS, "--allow-image-host", "127.0.0.1")) as allowed:
        other_name = address.replace("127.0.0.1", "localhost")
        assert "--allow-image-host" in refusal(allowed, asking(f"{other_name}/wide.png"))
        assert "status 302" in refusal(allowed, asking(f"{address}/moved"))
        assert asked == ["/moved"]
        fetched = chat(allowed, asking(f"{address}/wide.png?size=1"))
    assert fingerprint(fetched) == fingerprint(chat(http, asking(data_url(WIDE))))


def test_no_vision_refuses_images(serve):
    with connect(serve(IMAGES / "qwen35/hf", "--backend", "cpu", "--no-vision")) as blind:
        assert "--no-vision" in refusal(blind, asking(data_url(WIDE)))
        assert blind.get("/status").json()["reads_images"] is False
