"""Waiting, hanging up, and coming back."""

from contextlib import ExitStack

from dialects import CHAT
from serving import serving

from .wire import ENDLESS, TINY, chat, connect, fingerprint, letters, message, wait_until
from .wire import prompt_counts as counts

QUEUE_LIMIT = 64
UNENDING = {"messages": [message("user", "Go on")], "stream": True, **ENDLESS}


def is_idle(status):
    return status["running"] + status["queued"] == 0


def test_a_full_queue_is_refused_and_hanging_up_empties_it(http):
    before = wait_until(http, is_idle)["generated_tokens"]
    with ExitStack() as clients:
        for _ in range(1 + QUEUE_LIMIT):
            assert clients.enter_context(http.stream("POST", CHAT.path, json=UNENDING)).is_success
            wait_until(http, lambda status: status["running"])
        refused = http.post(CHAT.path, json=UNENDING)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
        assert http.post("/v1/messages", json=UNENDING).status_code == 529
        assert f"spillway_requests_queued {QUEUE_LIMIT}\n" in http.get("/metrics").text
    assert wait_until(http, is_idle)["generated_tokens"] - before < 30_000


def test_a_retry_resumes_where_prefill_had_got_to(http):
    messages = [message("system", letters("retry", 1000)), message("user", letters("long", 12_000))]
    with http.stream("POST", CHAT.path, json=UNENDING | {"messages": messages}) as response:
        progress = (line[10:] for line in response.iter_lines() if line.startswith(": prefill "))
        assert any(int(both.partition("/")[0]) > 1100 for both in progress)
    cached, total = counts(chat(http, *messages)["usage"])
    assert 900 < cached < total - 100


def test_a_conversation_outlives_kill_9(spillway, model, tmp_path):
    first = [message("system", letters("kill", 600)), message("user", "Hello")]
    second = [*first, message("assistant", "Hi"), message("user", "More")]
    answers = []
    for messages, folder in ((first, "kept"), (second, "kept"), (second, "empty")):
        with (
            serving(spillway, model, TINY, tmp_path / folder) as server,
            connect(server.url) as http,
        ):
            answers.append(chat(http, *messages))
    (_, before), (restored, _), (fresh, _) = (counts(answer["usage"]) for answer in answers)
    assert restored > before - 30 and fresh == 0
    assert fingerprint(answers[1]) == fingerprint(answers[2])
