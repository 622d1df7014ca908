#!/usr/bin/env python3
"""An agent's conversation with one model, through crashes of its server.

    conversation.py MODEL -- --memory 2.5GB --context 16384

Ten turns with reasoning and tools follow a long system prompt. The server is killed with SIGKILL
before the turns that --kill-before names. The run fails if a turn reads anything from before the
previous answer again, or if the last answer is not that of a server which reads everything afresh.
Flags after `--` go to `serve`.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from dialects import CHAT, Json
from serving import Server, serving

NAMES = ("cache", "slot", "layer", "token", "route", "plan", "arena", "store", "lease", "chunk")
PATH = {"type": "object", "properties": {"path": {"enum": ["a.py", "b.py"]}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": PATH}}]
# The prompt's last token opens the answer, and is tokenized again with it.
OPENING_TOKENS = 1


def code(generator: random.Random, lines: int) -> str:
    line = "{}_{} = {}({}, {})"
    return "\n".join(line.format(*generator.choices(NAMES, k=4), n) for n in range(lines))


def opening(server: Server, generator: random.Random, tokens: int) -> list[Json]:
    system = {"role": "system", "content": "You are a coding agent."}
    body = {"messages": [system, {"role": "user", "content": "Fix the bug."}]}
    while server.ask("/v1/messages/count_tokens", body)["input_tokens"] < tokens:
        system["content"] += "\n" + code(generator, 10)
    return list(body["messages"])


def request(messages: list[Json], turn: int) -> Json:
    """Two calls, and then an answer to the user. Random weights have to be told to call."""
    calls = turn % 3 != 0 and turn != 10
    return {
        "messages": messages,
        "tools": TOOLS,
        "tool_choice": "required" if calls else "none",
        "parallel_tool_calls": False,
        "reasoning_budget": 16,
        "max_tokens": 200 if calls else 48,
        "seed": turn,
        "logprobs": True,
    }


def follow_up(answer: Json, generator: random.Random) -> list[Json]:
    if calls := answer.get("tool_calls"):
        result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": code(generator, 10)}
        return [answer, result]
    return [answer, {"role": "user", "content": f"Now look at {generator.choice(NAMES)}."}]


def converse(args: argparse.Namespace, state: Path) -> tuple[Json, Json, bool]:
    """Gives the last request, its answer, and whether every turn reused its history."""
    generator, before, reused = random.Random(0), 0, True
    print("| Turn | Prompt | Previous answer and new tokens | Read | Seconds | Ends with |")
    print("|---|---|---|---|---|---|")
    with ExitStack() as running:
        server = running.enter_context(serving(args.spillway, args.model, args.flags, state))
        messages = opening(server, generator, args.prompt_tokens)
        for turn in range(1, 11):
            if killed := turn in args.kill_before:
                running.close()
                server = running.enter_context(
                    serving(args.spillway, args.model, args.flags, state)
                )
            body, start = request(messages, turn), time.monotonic()
            answer = server.ask(CHAT.path, body)
            (choice,), usage = answer["choices"], answer["usage"]
            total, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
            added = total - max(before - OPENING_TOKENS, 0)
            print(
                f"| {turn}{', after kill -9' * killed} | {total} | {added} | {total - cached} "
                f"| {time.monotonic() - start:.1f} | {choice['finish_reason']} |",
                flush=True,
            )
            before, reused = total, reused and total - cached <= added
            messages = messages + follow_up(choice["message"], generator)
    return body, answer, reused


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--spillway", type=Path, default="target/release/spillway")
    parser.add_argument("--prompt-tokens", type=int, default=8000)
    parser.add_argument("--kill-before", type=int, nargs="*", default=[2, 7, 10], metavar="TURN")
    args = parser.parse_intermixed_args()

    # Not in /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        body, answer, reused = converse(args, Path(folder))
        saved_bytes = sum(file.stat().st_size for file in Path(folder).glob("*/*"))
        print(f"\n{saved_bytes / 1e6:.0f} MB are saved.", flush=True)
        with serving(args.spillway, args.model, [*args.flags, "--no-state"], Path(folder)) as fresh:
            expected = fresh.ask(CHAT.path, body)
    if answer["choices"] != expected["choices"]:
        sys.exit("The last answer differs from that of a fresh read.")
    print("The last answer and its logprobs equal those of a fresh read.")
    if not reused:
        sys.exit("A turn read its history again.")


if __name__ == "__main__":
    main()
