"""`cargo xtask bench`, which drives the command and its server from outside."""

import json
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_one_benchmark_measures_every_workload_beside_a_baseline(spillway, model, tmp_path):
    command = [spillway.with_name("xtask"), "bench", model, "--out", tmp_path, "--commit", "abc"]
    command += ["--spillway", spillway, "--baseline", spillway, "--memory", "300MB", "--warm-up"]
    command += ["--prompt-tokens", "40", "--decode-tokens", "16", "--conversation-tokens", "40"]
    command += ["--serve", "--streams", "2", "--rounds", "1", "--threads", "1", "--no-controls"]
    tables = subprocess.check_output(command, text=True)

    (series,) = json.loads((tmp_path / "results.json").read_text())["series"]
    assert series["commit"] == "abc" and "/" not in series["command"]
    rows = {
        (*row["workload"], row["engine"]["program"]): row["runs"][0]["figures"]
        for row in series["rows"]
    }
    assert len(rows) == 6
    for program in ("spillway", "baseline"):
        assert rows["prompt", program]["prefill"] > 0
        assert 0 < rows["prompt", program]["footprint_bytes"] < 300e6
        assert rows["conversation", program]["later_turns_seconds"] > 0
    assert rows["served", "spillway"]["decode"] > 0
    assert rows["streams", "spillway"]["streams_gain"] > 0
    assert "to the baseline" in tables and "to `bench`'s" in tables
    assert (tmp_path / "speed.svg").is_file()
