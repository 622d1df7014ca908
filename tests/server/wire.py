"""What the server's tests share."""

import random
import string
import time
from collections.abc import Callable
from pathlib import Path

import httpx
from dialects import CHAT, Json

FIXTURES = Path(__file__).parents[2] / "fixtures"
CONTEXT = 32_768
TINY = ["--backend", "cpu", "--threads", "1", "--context", str(CONTEXT)]
# Only a failing test waits this long.
PATIENCE_SECONDS = 120
# With the tags and the stop tokens ruled out, an answer runs to its limit.
ENDLESS = {"logit_bias": dict.fromkeys(range(295, 304), -100)}


def connect(url: str, **headers: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, headers=headers, trust_env=False)


def letters(seed: str, count: int) -> str:
    return "".join(random.Random(seed).choices(string.ascii_letters, k=count))


def message(role: str, content: object, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def post(http: httpx.Client, path: str, body: Json) -> Json:
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return dict(response.json())


def chat(http: httpx.Client, *messages: Json, **fields: object) -> Json:
    body = {"messages": messages, "max_tokens": 4, "seed": 1, "logprobs": True, **ENDLESS}
    return post(http, CHAT.path, body | {"reasoning_effort": "none"} | fields)


def fingerprint(answer: Json) -> object:
    """Equal only if the prompts were."""
    return answer["usage"]["prompt_tokens"], answer["choices"][0]["logprobs"]["content"]


def prompt_counts(usage: Json) -> tuple[int, int]:
    """The cached tokens and all of them, from any dialect's usage."""
    if "cache_read_input_tokens" in usage:
        cached = usage["cache_read_input_tokens"]
        return cached, cached + usage["input_tokens"]
    kind = "input" if "input_tokens" in usage else "prompt"
    return usage[f"{kind}_tokens_details"]["cached_tokens"], usage[f"{kind}_tokens"]


def wait_until(http: httpx.Client, holds: Callable[[Json], object]) -> Json:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds(status := dict(http.get("/status").json())):
        assert time.monotonic() < deadline, status
        time.sleep(0.01)
    return status
