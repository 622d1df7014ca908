#!/usr/bin/env python3
"""Runs one Spillway command on Linux, and watches its memory and the model's page cache.

measure.py MODEL -- bench MODEL --memory 2.5GB --prompt-tokens 3000
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path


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
    parser.add_argument("model", type=Path)
    parser.add_argument("command", nargs="+")
    footprint(parser.parse_args())


if __name__ == "__main__":
    main()
