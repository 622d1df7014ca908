#!/usr/bin/env python3
"""Many clients ask, hang up and send nonsense to one server, on Linux.

    stress.py MODEL --memory 2.5GB --seconds 600 -- --parallel 4

A first server answers a set of seeded questions, one at a time. A second, with an empty state
folder, then meets the clients. The run fails if a request gets neither that same answer nor a
proper error, if work is left over at the end, or if the server's peak resident memory plus the
page cache of the model and the state folder is over the budget. Flags after `--` go to `serve`.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

from dialects import CHAT, DIALECTS, Dialect, Json, Question, Text, error_message, events, joined
from serving import HOST, Server, serving

WORDS = ("river", "stone", "light", "green", "seven", "north", "paper", "cloud", "iron", "salt")
QUEUE_IS_FULL = (429, 503, 529)
FAILED = "FAILED"

Answers = dict[tuple[Dialect, Question], Text]


class Busy(Exception):
    """The queue was full, and the server said so properly."""


def words(generator: random.Random, count: int) -> str:
    return " ".join(generator.choices(WORDS, k=count))


def questions(generator: random.Random, count: int) -> Iterator[tuple[Dialect, Question]]:
    """They share system prompts and the starts of their messages, so prefixes branch."""
    systems = [words(generator, 40) for _ in range(3)]
    openings = [f"Go on with this list: {words(generator, 10)}" for _ in range(2)]
    for seed in range(count):
        user = f"{generator.choice(openings)} {seed} {words(generator, 4)}"
        yield DIALECTS[seed % len(DIALECTS)], Question(generator.choice(systems), user, seed, 12)


@dataclass
class Client:
    port: int
    patience_seconds: float
    generator: random.Random

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(HOST, self.port, timeout=self.patience_seconds))

    @contextmanager
    def send(self, path: str, body: bytes) -> Iterator[HTTPConnection]:
        with self.connect() as connection:
            connection.request("POST", path, body, {"content-type": "application/json"})
            yield connection

    @contextmanager
    def ask(self, dialect: Dialect, question: Question, stream: bool) -> Iterator[HTTPResponse]:
        body = json.dumps(dialect.body(question, stream)).encode()
        with self.send(dialect.path, body) as connection, connection.getresponse() as response:
            if response.status != 200:
                message = error_message(dialect.path, response.read())
                raise Busy if response.status in QUEUE_IS_FULL else RuntimeError(message)
            yield response

    def lines(self, response: HTTPResponse) -> Iterator[bytes]:
        """Keep-alives would hide a lost request from the socket's timeout."""
        deadline = time.monotonic() + self.patience_seconds
        for line in response:
            if time.monotonic() > deadline:
                raise TimeoutError("nothing but keep-alives")
            yield line

    def answer(self, dialect: Dialect, question: Question, stream: bool) -> Text:
        with self.ask(dialect, question, stream) as response:
            if not stream:
                return dialect.whole_text(json.loads(b"".join(self.lines(response))))
            received = list(events(self.lines(response)))
        if sum(map(dialect.is_last_event, received)) != 1:
            raise RuntimeError(f"a stream ended with {received[-1:]}")
        return joined(map(dialect.event_text, received))

    def status(self) -> Json:
        with self.connect() as connection:
            connection.request("GET", "/status")
            return dict(json.load(connection.getresponse()))

    def complete(self, dialect: Dialect, question: Question, expected: Text) -> str:
        stream = self.generator.random() < 0.5
        text = self.answer(dialect, question, stream)
        if text != expected:
            raise RuntimeError(f"{text!r} in place of {expected!r}")
        return f"answered, {'streamed' if stream else 'whole'}"

    def cancel_at_once(self, dialect: Dialect, question: Question, _: Text) -> str:
        body = dialect.body(question, stream=self.generator.random() < 0.5)
        with self.send(dialect.path, json.dumps(body).encode()):
            time.sleep(self.generator.uniform(0, 0.05))
        return "cancelled at once"

    def cancel_before_decode(self, _: Dialect, question: Question, __: Text) -> str:
        """Only this dialect tells how far a request has got. New words give it some to read."""
        phase = self.generator.choice(["queued", "prefill"])
        longer = Question(question.system, words(self.generator, 150), question.seed, 1)
        with self.ask(CHAT, longer, stream=True) as response:
            if any(line.startswith(f": {phase}".encode()) for line in self.lines(response)):
                return f"cancelled, {phase}"
        return "ended before it could be cancelled"

    def cancel_in_decode(self, dialect: Dialect, question: Question, expected: Text) -> str:
        longer = Question(question.system, question.user, question.seed, 500)
        with self.ask(dialect, longer, stream=True) as response:
            texts = map(dialect.event_text, events(self.lines(response)))
            text = next(filter(None, texts), Text())
        # The limit may have cut the expected answer's last character in two.
        parts = [(text.reasoning, expected.reasoning), (text.content, expected.content)]
        if any(got[: len(wanted[:-1])] != wanted[:-1][: len(got)] for got, wanted in parts):
            raise RuntimeError(f"{text!r} does not start {expected!r}")
        return "cancelled, decode" if text else "ended before it could be cancelled"

    def cancel_in_upload(self, dialect: Dialect, _: Question, __: Text) -> str:
        with self.connect() as connection:
            connection.request("POST", dialect.path, b'{"model":', {"content-length": "1000"})
        return "cancelled, upload"

    def malformed(self, dialect: Dialect, question: Question, _: Text) -> str:
        body = dialect.body(question, stream=self.generator.random() < 0.5)
        whole = json.dumps(body).encode()
        endless = Question(question.system, "1 " * self.status()["context"], 0, 1)
        faults = {
            "cut short": whole[: self.generator.randrange(len(whole))],
            "not UTF-8": whole.replace(b"Go on", b"\xff\xfe"),
            "not an object": b"[1]",
            "wrong type": json.dumps(body | {dialect.prompt_field: 1.5}).encode(),
            "nested": b'{"%b":' % dialect.prompt_field.encode() + b"[" * 100_000,
            "beyond the context": json.dumps(dialect.body(endless, body["stream"])).encode(),
        }
        fault, data = self.generator.choice(list(faults.items()))
        with self.send(dialect.path, data) as connection:
            response = connection.getresponse()
            if response.status not in (400, *QUEUE_IS_FULL):
                raise RuntimeError(f"status {response.status} for a body that is {fault}")
            error_message(dialect.path, response.read())
        if response.status != 400:
            raise Busy
        return "refused as malformed"

    def run(self, answers: Answers, deadline: float) -> Counter[str]:
        actions: list[Callable[[Dialect, Question, Text], str]] = [self.complete] * 6
        actions += [self.malformed, self.cancel_before_decode] * 2
        actions += [self.cancel_at_once, self.cancel_in_decode, self.cancel_in_upload]
        outcomes: Counter[str] = Counter()
        while time.monotonic() < deadline:
            (dialect, question), expected = self.generator.choice(list(answers.items()))
            action = self.generator.choice(actions)
            try:
                outcomes[action(dialect, question, expected)] += 1
            except Busy:
                outcomes["refused as busy"] += 1
                time.sleep(self.generator.uniform(0, 0.5))
            except Exception as error:
                outcomes[FAILED] += 1
                print(f"{action.__name__}, {dialect.path}: {error!r}", file=sys.stderr)
                break
        return outcomes

    def becomes_idle(self) -> bool:
        deadline = time.monotonic() + self.patience_seconds
        while (status := self.status())["queued"] + status["running"]:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True


def answers_alone(client: Client, count: int) -> Answers:
    answers = {
        asked: client.answer(*asked, stream=False) for asked in questions(client.generator, count)
    }
    if 2 * len(set(answers.values())) <= count:
        sys.exit("This model's answers are too alike to show a mix-up.")
    return answers


def files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def drop_cache(model: Path) -> None:
    for path in files(model):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(path: Path) -> int:
    command = ["fincore", "--bytes", "--noheadings", "--output", "RES", *map(str, files(path))]
    # A state folder may be empty, and a file may leave it before it is measured.
    return sum(map(int, subprocess.run(command, capture_output=True).stdout.split()))


def peak_resident_bytes(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def stress(args: argparse.Namespace, server: Server, state: Path, answers: Answers) -> Json:
    clients = [
        Client(server.port, args.patience, random.Random(f"{args.seed} {number}"))
        for number in range(args.clients)
    ]
    deadline, peak_cached = time.monotonic() + args.seconds, 0
    with ThreadPoolExecutor(args.clients) as pool:
        runs = [pool.submit(client.run, answers, deadline) for client in clients]
        while wait(runs, timeout=0.5).not_done:
            peak_cached = max(peak_cached, cached_bytes(args.model) + cached_bytes(state))
    outcomes = sum((run.result() for run in runs), Counter[str]())
    if server.process.poll() is not None:
        sys.exit(f"The server ended with status {server.process.returncode}.")
    return {
        "outcomes": dict(sorted(outcomes.items())),
        "idle_at_the_end": clients[0].becomes_idle(),
        "distinct_answers": len(set(answers.values())),
        "cached_tokens": clients[0].status()["cached_tokens"],
        "peak_resident_bytes": peak_resident_bytes(server),
        "peak_page_cache_bytes": peak_cached,
        "budget_bytes": args.memory,
    }


def size_bytes(text: str) -> int:
    if not (match := re.fullmatch(r"([\d.]+)([MG])B", text)):
        raise argparse.ArgumentTypeError("write it as 500MB or 2.5GB")
    return round(float(match[1]) * {"M": 1e6, "G": 1e9}[match[2]])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a single GGUF file or a folder")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--spillway", default="target/release/spillway")
    parser.add_argument("--memory", type=size_bytes, required=True)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--questions", type=int, default=24)
    parser.add_argument("--patience", type=float, default=900, help="seconds until one is lost")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    flags = ["--memory", f"{args.memory / 1e6:f}MB", *args.flags]

    # Not in /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        with serving(args.spillway, args.model, flags, Path(folder, "alone")) as server:
            client = Client(server.port, args.patience, random.Random(args.seed))
            answers = answers_alone(client, args.questions)
        drop_cache(args.model)
        state = Path(folder, "together")
        state.mkdir(mode=0o700)
        with serving(args.spillway, args.model, flags, state) as server:
            report = stress(args, server, state, answers)

    print(json.dumps(report, indent=2))
    if FAILED in report["outcomes"] or not report["idle_at_the_end"]:
        sys.exit("Requests were lost or answered wrongly.")
    if report["peak_resident_bytes"] + report["peak_page_cache_bytes"] > args.memory:
        sys.exit("The footprint is over the budget.")


if __name__ == "__main__":
    main()
