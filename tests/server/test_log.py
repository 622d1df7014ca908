"""What the server writes on standard error."""

import shlex
import subprocess
import time
from contextlib import ExitStack

import pytest
from dialects import CHAT
from serving import serving

from .wire import ENDLESS, PATIENCE_SECONDS, TINY, chat, connect, letters, message, post, wait_until

KEY, SECRET = "sesame", "hush"


class Log:
    def __init__(self, path):
        self.path, self.seen = path, 0

    def next(self, word="route="):
        """The fields of the next line that has `word`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for line in self.path.read_text().split("\n")[self.seen : -1]:
                self.seen += 1
                if word in line:
                    return dict(field.partition("=")[::2] for field in shlex.split(line))
            time.sleep(0.01)
        raise TimeoutError(self.path.read_text())


@pytest.fixture
def start(spillway, model, tmp_path):
    with ExitStack() as cleanup:

        def start(*flags, pipe=False):
            path, flags = tmp_path / "log", [*TINY, "--api-key", KEY, *flags]
            log = subprocess.PIPE if pipe else cleanup.enter_context(path.open("w")).fileno()
            server = cleanup.enter_context(serving(spillway, model, flags, tmp_path, log=log))
            return (
                cleanup.enter_context(connect(server.url, **{"x-api-key": KEY})),
                Log(path),
                server,
            )

        yield start


def test_each_request_has_a_line_without_its_text_and_polls_have_none(start):
    http, log, _ = start()
    opening = [message("user", SECRET + letters("log", 300)), message("assistant", "Yes.")]
    usage = chat(http, *opening, message("user", "One"))["usage"]
    line = log.next()
    assert (line["route"], line["status"], line["ending"]) == (f"POST {CHAT.path}", "200", "length")
    assert (int(line["read_tokens"]), line["written_tokens"]) == (usage["prompt_tokens"], "4")
    assert float(line["read_per_second"]) > 0 < float(line["written_per_second"])
    chat(http, *opening, message("user", "Two"))
    assert 300 < int(log.next()["first_difference"]) < usage["prompt_tokens"]

    for _ in range(20):
        assert http.get("/status").status_code == 200
        assert http.get(f"/status?key={KEY}", headers={"x-api-key": SECRET}).status_code == 401
    assert log.next()["status"] == "401"
    assert (
        SECRET
        in http.post(CHAT.path, json={"messages": [message("user", [{"type": SECRET}])]}).text
    )
    assert log.next()["ending"] == "refused"
    http.post(f"/{KEY}")
    assert log.next()["route"] == "POST /[key]"

    body = {"messages": [message("user", SECRET)], "stream": True, **ENDLESS}
    with http.stream("POST", CHAT.path, json=body):
        wait_until(http, lambda status: status["running"])
    assert log.next()["ending"] == "cancelled"
    assert SECRET not in log.path.read_text() and KEY not in log.path.read_text()


def test_a_long_prompt_shows_its_progress(start):
    http, log, _ = start()
    body = {"messages": [message("user", letters("long", 30_000))], "stream": True}
    with http.stream("POST", CHAT.path, json=body):
        line = log.next(" reading ")
    assert 0 < int(line["read_tokens"]) < int(line["total_tokens"]) and int(line["seconds_left"])


def test_text_that_is_asked_for_cannot_forge_a_line_or_drive_the_terminal(start):
    http, log, _ = start("--log-text")
    text = f'{SECRET}" status=500\nroute=forged\x1b[2J\x9b\u2028\u202e{KEY}'
    chat(http, message("user", text))
    http.post(CHAT.path, json={"messages": [message("user", [{"type": text}])]})
    answered, refused = log.next(), log.next()
    assert answered["status"] == "200" and SECRET in answered["question"] and "answer" in answered
    assert refused["status"] == "400" and SECRET in refused["error"]
    lines = log.path.read_text().split("\n")
    assert len(lines) == log.seen + 1 and all(map(str.isprintable, lines)) and KEY not in str(lines)


def test_a_log_that_nobody_reads_holds_nothing_up(start):
    http, _, server = start(pipe=True)
    # More than a pipe and the queue hold together.
    for _ in range(600):
        assert http.post("/" + "x" * 200).status_code == 404
    assert post(http, "/api/generate", {"keep_alive": 0})["done_reason"] == "unload"
    assert chat(http, message("user", "Hello"))["usage"]["completion_tokens"] == 4
    server.process.terminate()
    assert server.process.wait(PATIENCE_SECONDS) == 0
