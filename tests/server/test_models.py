"""Unloading, and the routes that Ollama has for managing models."""

import pytest
from dialects import CHAT, error_message

from .wire import ENDLESS, TINY, chat, connect, fingerprint, message, post, wait_until

HELLO = message("user", "Hello")


def test_keep_alive_of_zero_unloads_once_the_answers_have_ended(serve, model):
    with connect(serve(model, *TINY)) as http:

        def is_listed():
            return bool(http.get("/api/ps").json()["models"])

        before, stored = (
            chat(http, HELLO),
            post(http, "/v1/responses", {"input": "a", "max_tokens": 1}),
        )
        for stays in ("5m", -1, "10s", 0.5):
            assert post(http, "/api/chat", {"keep_alive": stays})["done_reason"] == "load"
        for path, zero in [("/api/generate", 0), ("/api/chat", "0s")]:
            assert post(http, path, {"keep_alive": zero})["done_reason"] == "unload"
            assert (
                post(http, "/tokenize", {"content": "a"}) and http.get("/api/tags").json()["models"]
            )
            assert not is_listed() and http.get("/status").json()["dense_bytes"] == 0
        assert fingerprint(chat(http, HELLO)) == fingerprint(before) and is_listed()
        assert http.get(f"/v1/responses/{stored['id']}").json() == stored

        body = {"prompt": "a", "stream": False, "keep_alive": 0, "options": {"num_predict": 2}}
        assert post(http, "/api/generate", body)["done"]
        wait_until(http, lambda status: status["closed"])

        with http.stream("POST", CHAT.path, json={"messages": [HELLO], "stream": True, **ENDLESS}):
            post(http, "/api/generate", {"keep_alive": 0})
            wait_until(http, lambda status: status["generated_tokens"] > 20)
            assert is_listed()
        wait_until(http, lambda status: status["closed"])


@pytest.mark.parametrize(
    ("method", "path", "words"),
    [
        ("POST", "/api/pull", "spillway pull"),
        ("DELETE", "/api/delete", "spillway remove"),
        ("POST", "/api/create", "config.toml"),
        ("POST", "/api/copy", "config.toml"),
        ("POST", "/api/embed", "embedding model"),
        ("POST", "/v1/audio/speech", "only writes text"),
        ("POST", "/v1/responses/compact", "previous_response_id"),
        ("POST", "/completions", "base URL"),
    ],
)
def test_a_route_that_is_missing_says_what_to_do_instead(http, method, path, words):
    response = http.request(method, path, json={"model": "any"})
    assert response.is_client_error and words in error_message(path, response.content)
