"""The command in a terminal: the chat, and what happens when the terminal closes."""

import fcntl
import http.client
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import termios
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from select import select

import pytest
import scripted
from serving import Server, apart

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODEL = FIXTURES / "images/gemma4/bf16.gguf"
PATIENCE_SECONDS = 60
PROMPT, MARK_PASTES = "> ", "\x1b[?2004h"
# Longer than the line and the buffer that a terminal keeps.
PASTE = "Ramble\r\n\tindented\r/exit\r" + "x" * 5000 + "\rend"


class Terminal:
    def __init__(self, command, hang_up):
        self.keyboard, terminal = pty.openpty()
        self.unread = b""

        def take_terminal():
            signal.signal(signal.SIGHUP, hang_up)
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        environment = os.environ | {"TERM": "xterm"}
        self.process = subprocess.Popen(
            command, **streams, env=environment, start_new_session=True, preexec_fn=take_terminal
        )
        os.close(terminal)
        os.set_blocking(self.keyboard, False)

    def type(self, text):
        """Goes on reading the screen, so that neither side waits for the other."""
        keys = text.encode()
        while keys:
            shows, takes, _ = select([self.keyboard], [self.keyboard], [], PATIENCE_SECONDS)
            assert shows or takes
            self.unread += os.read(self.keyboard, 4096) if shows else b""
            keys = keys[os.write(self.keyboard, keys) :] if takes else keys

    def paste(self, text):
        self.type(f"\x1b[200~{text}\x1b[201~\r")

    def read_until(self, pattern):
        """The match, in what has been shown since the last one."""
        while not (found := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select([self.keyboard], [], [], PATIENCE_SECONDS)[0], self.unread[-2000:]
            self.unread += os.read(self.keyboard, 65536)
        self.unread = self.unread[found.end() :]
        return found

    def prompt_tokens(self):
        return int(self.read_until(r"(\d+) prompt tokens")[1])

    def close(self):
        if self.keyboard is not None:
            os.close(self.keyboard)
            self.keyboard = None

    def status(self):
        with suppress(OSError):
            self.read_until("the end of the output")
        return self.process.wait(PATIENCE_SECONDS)


@contextmanager
def opened(*command, hang_up=signal.SIG_DFL) -> Iterator[Terminal]:
    terminal = Terminal([*command, "--backend", "cpu", "--threads", "1"], hang_up)
    try:
        yield terminal
    finally:
        terminal.process.kill()
        terminal.process.wait()
        terminal.close()


@pytest.fixture(autouse=True)
def private(tmp_path, monkeypatch):
    """Each test has servers and chats of its own, in this folder."""
    for name, value in apart(tmp_path / "user").items():
        monkeypatch.setenv(name, value)
    return tmp_path / "user/spillway"


@pytest.fixture(scope="module")
def rambler(tmp_path_factory):
    rules = [scripted.Rule("Ramble\n", "Noted."), scripted.Rule("Ramble", "On. ", endless=True)]
    return scripted.write(tmp_path_factory.mktemp("models") / "scripted", rules)


def piped_tokens(spillway, model, text):
    command = [spillway, "run", model, "--no-state", "--json", "--backend", "cpu"]
    answer = subprocess.check_output(command, input=text.encode())
    return json.loads(answer)["stats"]["prompt_tokens"]


def test_lines_typed_ahead_are_all_answered_and_clear_starts_over(spillway):
    image = FIXTURES / "images/files/wide.png"
    with opened(spillway, "run", MODEL, "--no-state", "--max-tokens=2", "--image", image) as chat:
        chat.type("Hi\nHi\n/clear\nHi\n/exit\n")
        first, second, cleared = (chat.prompt_tokens() for _ in range(3))
        assert cleared == first < second < 2 * first
        assert chat.status() == 0


def test_a_prompt_does_not_wait_for_the_terminal_unless_it_is_a_dash(spillway, rambler):
    with opened(spillway, "run", rambler, "Hi", "there", "--no-state") as run:
        assert (run.prompt_tokens(), run.status()) == (
            piped_tokens(spillway, rambler, "Hi there"),
            0,
        )
    with opened(spillway, "run", rambler, "-", "--no-state") as run:
        run.type("a\nb\n\x04")
        assert run.prompt_tokens() == piped_tokens(spillway, rambler, "a\nb\n")


def test_a_paste_is_one_whole_message(spillway, rambler):
    with opened(spillway, "run", rambler, "--no-state") as chat:
        chat.read_until(PROMPT)
        chat.paste(PASTE)
        plain = re.sub("\r\n?", "\n", PASTE)
        assert chat.prompt_tokens() == piped_tokens(spillway, rambler, plain)


def test_a_paste_during_an_answer_is_one_whole_message_too(spillway, rambler):
    with opened(spillway, "run", rambler, "--no-state", "--max-tokens", "1000") as chat:
        chat.read_until(PROMPT)
        chat.type("Ramble\r")
        before = chat.read_until(r"^.*?On\. ")[0].decode()
        assert re.findall(r"\x1b\[\?2004.", before)[-1] == MARK_PASTES
        chat.type("/clear\r")
        chat.paste(PASTE)
        chat.prompt_tokens()
        plain = re.sub("\r\n?", "\n", PASTE)
        assert chat.prompt_tokens() == piped_tokens(spillway, rambler, plain)
        chat.type("/exit\r")
        assert chat.status() == 0
        assert termios.tcgetattr(chat.keyboard)[3] & termios.ICANON


def test_a_chat_that_outgrows_the_context_says_so_and_drops_nothing_unseen(spillway, rambler):
    with opened(spillway, "run", rambler, "--no-state", "--context", "200") as chat:
        # The model has nothing to say to the first.
        chat.type("Hi\rRamble\rHi\r/clear\rHi\r")
        first, second = chat.prompt_tokens(), chat.prompt_tokens()
        assert second > piped_tokens(spillway, rambler, "Hi\nRamble\n") + 10
        chat.read_until("cut short by the end of the context")
        chat.read_until("context holds 200.*not part of the conversation.*/clear")
        assert chat.prompt_tokens() == first


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on_from_it(spillway, rambler):
    with opened(spillway, "run", rambler, "--no-state") as chat:
        chat.type("Ramble\r")
        chat.read_until(r"On\. ")
        chat.type("\x03")
        first = chat.prompt_tokens()
        chat.type("Hi\r")
        assert chat.prompt_tokens() > first


def test_quotes_and_alt_enter_make_one_message_and_an_unknown_command_none(spillway, rambler):
    with opened(spillway, "run", rambler, "--no-state") as chat:
        chat.type("/hlep\r/etc/hosts is it\r/help\r")
        chat.read_until("no command /hlep.*no command /etc/hosts.*/image FILE")
        for keys in ['"""\r/a\r\r  b\r"""\r', '"""/a\x1b\r\x1b\r  b"""\r']:
            chat.type(keys + "/clear\r")
            assert chat.prompt_tokens() == piped_tokens(spillway, rambler, "/a\n\n  b")
        chat.type("a\x1b\rb\r")
        assert chat.prompt_tokens() == piped_tokens(spillway, rambler, "a\nb")


def test_settings_change_in_mid_chat_and_a_wrong_one_changes_nothing(spillway, rambler):
    with opened(spillway, "run", rambler, "--no-state", "--max-tokens", "9") as chat:
        chat.type("/set max-tokens 3\r/set max_token 1\r/set temperature -1\r/set memory 1GB\r")
        chat.read_until("nearest is `max-tokens`.*out of range.*no setting")
        chat.type("/system Be brief.\r/set\rRamble\r")
        chat.read_until(r"system +Be brief\..*max-tokens +3")
        assert chat.prompt_tokens() > piped_tokens(spillway, rambler, "Ramble\nBe brief.")
        chat.read_until(r" 3 generated")


@pytest.mark.parametrize("is_shared", [False, True], ids=["alone", "through a server"])
def test_an_image_joins_in_mid_chat_and_a_kill_loses_no_turn(spillway, tmp_path, is_shared):
    image = shutil.copy(FIXTURES / "images/files/wide.png", tmp_path / "a picture.png")
    flags = [MODEL, "--no-state", "--max-tokens=2", "--seed=1", "--image-tokens=64"]
    opening = f"Hi\r/image absent.png\r/image '{image}'\rWhat\r"
    with opened(spillway, "run", *flags, "--no-history") as chat:
        chat.type(opening + "What\r")
        expected = [chat.prompt_tokens() for _ in range(3)]
        assert expected[1] - expected[0] > expected[2] - expected[1] + 30
    with ExitStack() as stack:
        if is_shared:
            serving(stack.enter_context(opened(spillway, "serve", *flags, "--port", "0")))
        with opened(spillway, "run", *flags, "--continue") as chat:
            assert (b"Using the server" in chat.read_until("no saved chat.*/help")[0]) == is_shared
            chat.type(opening)
            assert [chat.prompt_tokens() for _ in range(2)] == expected[:2]
        image.unlink()
        with opened(spillway, "run", *flags, "--continue") as chat:
            chat.read_until("Continuing after turn 2.*/help")
            # Up brings back the last line of the chat that was killed.
            chat.type("\x1b[A\r")
            assert chat.prompt_tokens() == expected[2]


def test_two_chats_from_one_saved_chat_keep_their_own_turns(spillway, rambler, private):
    command = [spillway, "run", rambler, "--no-state", "--continue"]
    subprocess.run([*command, "start"], stdin=subprocess.DEVNULL, check=True)
    with opened(*command) as one, opened(*command) as other:
        for chat in (one, other):
            chat.read_until("Continuing")
        for chat, word in [(one, "a"), (other, "b"), (one, "c"), (other, "d")]:
            chat.type(word + "\r")
            chat.prompt_tokens()
    saved = [path.read_text().splitlines()[1:] for path in private.glob("chats/*.jsonl")]
    questions = [[json.loads(line)["question"]["content"] for line in lines] for lines in saved]
    assert sorted(questions) == [["start", "a", "c"], ["start", "b", "d"]]
    assert (private / "chats/input-history").stat().st_mode & 0o077 == 0


def requests(spillway):
    return json.loads(subprocess.check_output([spillway, "ps", "--json"]))["servers"][0]["requests"]


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_ctrl_c_and_a_closed_pipe_end_a_servers_answer_as_they_do_alone(spillway, rambler):
    command = [spillway, "run", rambler, "Ramble", "--no-state", "--no-stdin"]
    with opened(spillway, "serve", rambler, "--port", "0", "--no-state") as server:
        serving(server)
        with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as run:
            wait_until(lambda: any(each["generated_tokens"] for each in requests(spillway)))
            with opened(*command) as queued:
                queued.read_until("Waiting for the server")
                table = subprocess.check_output([spillway, "ps"], text=True)
                assert re.search(r"answering, \d+ tokens so far\n.*queued", table)
                queued.type("\x03")
                assert queued.status() == 130
            run.send_signal(signal.SIGINT)
            answer = json.load(run.stdout)
        assert (run.returncode, answer["finish_reason"]) == (0, "cancelled")
        assert answer["text"] == "On. " * len(answer["tokens"]) != ""
        with opened(*command) as run:
            run.read_until(r"On\. ")
            run.type("\x03")
            assert run.prompt_tokens() and run.status() == 130
        with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
            run.stdout.read(4)
            run.stdout.close()
        assert run.returncode == 0 and requests(spillway) == []


def test_a_server_that_dies_in_mid_answer_is_an_error_and_the_chat_goes_on(spillway, rambler):
    with opened(spillway, "serve", rambler, "--port", "0", "--no-state") as server:
        serving(server)
        with opened(spillway, "run", rambler, "--no-state") as chat:
            chat.type("Ramble\r")
            chat.read_until(r"Using the server.*On\. ")
            with opened(spillway, "run", rambler, "Hi", "--no-state", "--json") as queued:
                wait_until(lambda: len(requests(spillway)) == 2)
                server.process.kill()
                queued.read_until("error: the server at .* stopped before the answer was whole")
                assert queued.status() == 1
            chat.read_until("stopped before the answer was whole.*not part of the conversation")
            chat.type("Hi\r")
            assert chat.prompt_tokens() == piped_tokens(spillway, rambler, "Hi")


def test_launch_shows_a_long_prompt_in_the_title_and_leaves_the_screen_alone(
    spillway, rambler, tmp_path, monkeypatch
):
    agent = tmp_path / "claude"
    agent.write_text('#!/bin/sh\necho "$ANTHROPIC_BASE_URL"\nread line\necho bye\n')
    agent.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with opened(spillway, "launch", "claude", rambler, "--no-api-key", "--no-state") as terminal:
        server = serving(terminal)
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps({"prompt": "x " * 60_000}))
            title = r"\x1b\]2;Spillway: reading, \d+% of \d+ tokens, [^\x07]* left\x07"
            shown = terminal.read_until(f"^.*?{title}")[0]
        shown += terminal.read_until(r"^.*?\x1b\[23;2t")[0]
        assert re.sub(rb"\x1b\][^\x07]*\x07|\x1b\[2[23];2t", b"", shown).strip() == b""
        terminal.type("\r")
        terminal.read_until("bye")
        assert terminal.status() == 0


def saved_tokens(state):
    """The longest prefix that has a snapshot."""
    return max((int(path.name.split("-")[2]) for path in state.rglob("*.snapshot")), default=0)


def serving(terminal):
    return Server(terminal.process, int(terminal.read_until(r"http://127\.0\.0\.1:(\d+)\s")[1]))


def ramble(server):
    """Gives the length of a conversation whose end only a final save writes."""
    body = {"messages": [{"role": "user", "content": "Ramble"}], "max_tokens": 400}
    return server.ask("/v1/chat/completions", body)["usage"]["total_tokens"]


def test_a_server_saves_when_its_terminal_closes(spillway, rambler, tmp_path):
    with opened(spillway, "serve", rambler, "--port", "0", "--state-dir", tmp_path) as terminal:
        tokens = ramble(serving(terminal))
        terminal.close()
        # A shell passes the signal on as well.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while terminal.process.poll() is None and time.monotonic() < deadline:
            terminal.process.send_signal(signal.SIGHUP)
            time.sleep(0.001)
        assert terminal.process.returncode == 0
    assert saved_tokens(tmp_path) >= tokens - 1


def test_under_nohup_a_server_outlives_its_terminal(spillway, rambler, tmp_path):
    command = [spillway, "serve", rambler, "--port", "0", "--state-dir", tmp_path]
    with opened(*command, hang_up=signal.SIG_IGN) as terminal:
        server = serving(terminal)
        terminal.close()
        time.sleep(0.5)
        tokens = ramble(server)
        terminal.process.terminate()
        assert terminal.process.wait(PATIENCE_SECONDS) == 0
    assert saved_tokens(tmp_path) >= tokens - 1


@pytest.mark.parametrize("hang_up", [signal.SIG_DFL, signal.SIG_IGN], ids=["plain", "nohup"])
def test_launch_saves_when_its_terminal_closes_and_ends_only_with_its_agent(
    spillway, rambler, tmp_path, monkeypatch, hang_up
):
    agent = tmp_path / "claude"
    agent.write_text('#!/bin/sh\necho "$ANTHROPIC_BASE_URL"\nexec sleep 600\n')
    agent.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    command = [spillway, "launch", "claude", rambler, "--no-api-key", "--state-dir", tmp_path]
    with opened(*command, hang_up=hang_up) as terminal:
        server = serving(terminal)
        tokens, ending = ramble(server), signal.SIGHUP
        terminal.close()
        if hang_up == signal.SIG_IGN:
            time.sleep(0.5)
            assert server.is_healthy()
            terminal.process.send_signal(ending := signal.SIGTERM)
        assert terminal.process.wait(PATIENCE_SECONDS) == 128 + ending
    assert saved_tokens(tmp_path) >= tokens - 1
