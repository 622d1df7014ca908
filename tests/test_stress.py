"""A short run of tools/stress.py on a tiny model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.mark.skipif(sys.platform != "linux", reason="the footprint is read from /proc and fincore")
def test_no_request_is_lost_or_mixed_up_among_32_unruly_clients(spillway):
    command = [sys.executable, "tools/stress.py", "fixtures/models/qwen35/q8_0.gguf"]
    command += ["--spillway", spillway, "--memory", "300MB", "--seconds", "10", "--patience", "120"]
    command += ["--", "--backend", "cpu", "--parallel", "4"]
    report = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert set(report["outcomes"]) >= {
        *("answered, streamed", "answered, whole", "refused as malformed"),
        *("cancelled, queued", "cancelled, prefill", "cancelled, decode", "cancelled, upload"),
    }
    assert report["cached_tokens"] > 0
