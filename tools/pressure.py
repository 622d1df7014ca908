#!/usr/bin/env python3
"""Takes most of a Linux machine's free memory from a server, and watches it give way and regrow."""

import argparse
import json
import mmap
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import Server, serving

STEP_BYTES = 256 << 20
WATCH_SECONDS = 4
REGROW_SECONDS = 30


def kilobytes_field(path: str, name: str) -> int:
    lines = Path(path).read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def available_bytes() -> int:
    return kilobytes_field("/proc/meminfo", "MemAvailable")


def answer(server: Server, tokens: int) -> object:
    body = {"prompt": list(range(1000, 1100)), "seed": 1, "max_tokens": tokens, "logprobs": 0}
    return server.ask("/v1/completions", body)["choices"][0]["logprobs"]


def take(total_bytes: int) -> list[mmap.mmap]:
    pieces = []
    for _ in range(total_bytes // STEP_BYTES):
        pieces.append(mmap.mmap(-1, STEP_BYTES, flags=mmap.MAP_PRIVATE))
        pieces[-1].madvise(mmap.MADV_HUGEPAGE)
        pieces[-1][:: mmap.PAGESIZE] = bytes(STEP_BYTES // mmap.PAGESIZE)
    return pieces


def measure(server: Server, leave_bytes: int, tokens: int) -> dict[str, object]:
    def resident_bytes() -> int:
        return kilobytes_field(f"/proc/{server.process.pid}/status", "VmRSS")

    expected = answer(server, tokens)
    before = resident_bytes()
    # The last gigabytes go while an answer is being written.
    ballast = take(available_bytes() - 4 * leave_bytes)
    with ThreadPoolExecutor() as pool:
        during = pool.submit(answer, server, tokens)
        ballast += take(3 * leave_bytes)
        taken_at = time.monotonic()
        samples: list[tuple[float, int, int]] = []
        while (seconds := time.monotonic() - taken_at) < WATCH_SECONDS or not during.done():
            samples.append((round(seconds, 2), resident_bytes(), available_bytes()))
            time.sleep(0.25)
    taken = len(ballast) * STEP_BYTES
    ballast.clear()
    freed_at = time.monotonic()
    while server.ask("/status")["withheld_bytes"] and time.monotonic() < freed_at + REGROW_SECONDS:
        time.sleep(0.1)
    calm_seconds = time.monotonic() - freed_at
    after = answer(server, tokens)
    return {
        "taken_bytes": taken,
        "resident_bytes_before_and_after": [before, resident_bytes()],
        "seconds_resident_and_available_under_pressure": samples,
        "seconds_until_it_may_regrow": calm_seconds,
        "answers_are_identical": expected == during.result() == after,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    parser.add_argument("--spillway", type=Path, default=Path("target/release/spillway"))
    parser.add_argument("--leave-gb", type=float, default=1.0, help="of the available memory")
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    arguments = parser.parse_intermixed_args()
    with (
        tempfile.TemporaryDirectory() as state,
        serving(arguments.spillway, arguments.model, arguments.flags, Path(state)) as server,
    ):
        print(json.dumps(measure(server, int(arguments.leave_gb * 1e9), arguments.tokens)))


if __name__ == "__main__":
    main()
