#!/usr/bin/env python3
"""Total decoding speed with one stream and with several, in turns on one server.

    parallel.py MODEL --streams 4 -- --memory 16GB

A long prompt fills the expert cache first. Prompts are random tokens and sampling is hot, so no two
streams share their routes. Flags after `--` go to `serve`.
"""

import argparse
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import Server, serving

SAMPLING = {"temperature": 2, "top_k": 0, "top_p": 1}


def complete(server: Server, seed: int, prompt_tokens: int, tokens: int) -> None:
    prompt = random.Random(seed).choices(range(40_000), k=prompt_tokens)
    server.ask("/v1/completions", {"prompt": prompt, "max_tokens": tokens, "seed": seed} | SAMPLING)


def tokens_per_second(server: Server, seeds: range, tokens: int) -> float:
    before = server.ask("/status")
    with ThreadPoolExecutor(len(seeds)) as pool:
        list(pool.map(lambda seed: complete(server, seed, 4, tokens), seeds))
    after = server.ask("/status")
    # An answer's first token comes from its prefill.
    decoded = after["generated_tokens"] - before["generated_tokens"] - len(seeds)
    return float(decoded / (after["decode_seconds"] - before["decode_seconds"]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--spillway", type=Path, default="target/release/spillway")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()
    flags = ["--parallel", str(args.streams), "--no-state", *args.flags]

    ratios = []
    with (
        tempfile.TemporaryDirectory() as unused,
        serving(args.spillway, args.model, flags, Path(unused)) as server,
    ):
        complete(server, -2, 1000, 1)
        for first in range(0, 100 * args.rounds, 100):
            alone = tokens_per_second(server, range(first, first + 1), args.tokens)
            seeds = range(first + 1, first + 1 + args.streams)
            together = tokens_per_second(server, seeds, args.tokens)
            ratios.append(together / alone)
            print(f"one stream {alone:.1f}, {args.streams} streams {together:.1f}", flush=True)
    print(f"median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
