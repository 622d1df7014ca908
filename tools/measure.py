#!/usr/bin/env python3
"""Measures Spillway from outside, on Linux: its speed beside llama.cpp, or its footprint.

    measure.py speed MODEL --llama-bench PATH --memory 2.5GB 6GB 16GB
    measure.py footprint MODEL -- bench MODEL --memory 2.5GB --prompt-tokens 3000

`speed` runs fresh processes one after another on the same file, and times the disk around each.
`footprint` runs one Spillway command, and watches its resident memory and the model's page cache.
"""

import argparse
import json
import mmap
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# One matrix of one Qwen3.6 expert, with its alignment, and about as many as decoding has in flight.
READ_BYTES = 593_920
READERS = 12


def model_files(model: Path) -> list[Path]:
    return [file for file in model.rglob("*") if file.is_file()] if model.is_dir() else [model]


def drop_cache(model: Path) -> None:
    for path in model_files(model):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(model: Path) -> int:
    command = ["fincore", "--bytes", "--noheadings", "--output", "RES"]
    command += map(str, model_files(model))
    # A state folder may be empty, and a file may leave it before it is measured.
    return sum(map(int, subprocess.run(command, capture_output=True).stdout.split()))


def disk_bytes_per_second(model: Path, seconds: float = 3) -> float:
    """Direct reads at random places, with nothing else running."""
    descriptor = os.open(model, os.O_RDONLY | os.O_DIRECT)
    pages = (model.stat().st_size - READ_BYTES) // mmap.PAGESIZE
    start = time.monotonic()

    def read(_: int) -> int:
        # Into a huge page, as the engine reads: scattered small ones can be several times slower.
        memory = mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        buffer, total = memoryview(memory)[:READ_BYTES], 0
        while time.monotonic() - start < seconds:
            total += os.preadv(descriptor, [buffer], random.randrange(pages) * mmap.PAGESIZE)
        return total

    with ThreadPoolExecutor(READERS) as pool:
        total = sum(pool.map(read, range(READERS)))
    os.close(descriptor)
    return total / (time.monotonic() - start)


def run_json(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(word) for word in command]))


def time_llama(args: argparse.Namespace) -> tuple[float, float]:
    """Prefill and decode with the whole file in memory. An empty context favours its decode."""
    runs = run_json(
        *(args.llama_bench, "--model", args.model, "--threads", args.threads, "--output", "json"),
        *("--n-prompt", args.prompt_tokens, "--n-gen", args.decode_tokens, "--repetitions", 1),
        *("--no-warmup", "--load-mode", "none"),
    )
    drop_cache(args.model)
    return runs[0]["avg_ts"], runs[1]["avg_ts"]


def speed(args: argparse.Namespace) -> None:
    peer_prefill, peer_decode = time_llama(args)
    print("| Engine | Prefill | Decode | Misses a token | Disk | Share of the disk's limit |")
    print("|---|---|---|---|---|---|")
    print(f"| llama.cpp, resident | {peer_prefill:.1f} | {peer_decode:.1f} | | | |", flush=True)
    for memory in args.memory:
        before = disk_bytes_per_second(args.model)
        stats = run_json(
            *(args.spillway, "bench", args.model, "--backend", "cpu", "--threads", args.threads),
            *("--memory", memory, "--context", args.context, "--json"),
            *("--prompt-tokens", args.prompt_tokens, "--decode-tokens", args.decode_tokens),
        )["stats"]
        disk = (before + disk_bytes_per_second(args.model)) / 2
        prefill, decode = stats["prefill_tokens_per_second"], stats["decode_tokens_per_second"]
        misses = stats["expert_misses"] / args.decode_tokens
        print(
            f"| Spillway, {memory} | {prefill:.1f} ({prefill / peer_prefill:.2f}x) "
            f"| {decode:.1f} ({decode / peer_decode:.2f}x) | {misses:.0f} | {disk / 1e9:.1f} GB/s "
            f"| {decode * misses * args.expert_bytes / disk:.0%} |",
            flush=True,
        )


def footprint(args: argparse.Namespace) -> None:
    drop_cache(args.model)
    child = subprocess.Popen([args.spillway, *args.command])
    peak_cached = 0
    while True:
        ended, status, usage = os.wait4(child.pid, os.WNOHANG)
        peak_cached = max(peak_cached, cached_bytes(args.model))
        if ended:
            break
        time.sleep(0.5)
    peak_resident = usage.ru_maxrss * 1024
    total = peak_resident + peak_cached
    print(f"peak resident {peak_resident:,} + peak page cache {peak_cached:,} = {total:,} bytes")
    sys.exit(os.waitstatus_to_exitcode(status))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--spillway", default="target/release/spillway")
    commands = parser.add_subparsers(required=True)

    timing = commands.add_parser("speed")
    timing.set_defaults(measure=speed)
    timing.add_argument("model", type=Path, help="a single GGUF file")
    timing.add_argument("--llama-bench", required=True)
    timing.add_argument("--memory", nargs="+", required=True)
    timing.add_argument("--threads", type=int, default=os.cpu_count())
    timing.add_argument("--context", type=int, default=4096)
    timing.add_argument("--prompt-tokens", type=int, default=3000)
    timing.add_argument("--decode-tokens", type=int, default=128)
    timing.add_argument("--expert-bytes", type=int, default=1_769_472, help="for the disk's limit")

    watching = commands.add_parser("footprint")
    watching.set_defaults(measure=footprint)
    watching.add_argument("model", type=Path)
    watching.add_argument("command", nargs="+")

    args = parser.parse_args()
    args.measure(args)


if __name__ == "__main__":
    main()
