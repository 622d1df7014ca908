"""The stand-ins have the published models' tensors, and run."""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
from standin import gemma, qwen
from standin.family import Options
from standin.mixed import mixed_kind
from standin.tensors import GRIDS, Kind, Matrix, stored_bytes

ROOT = Path(__file__).resolve().parent.parent
WHOLE = Options(layers=None, draft_head=False, ngram_rows=20_000_000)
DRAFTING = Options(layers=None, draft_head=True, ngram_rows=20_000_000)


@pytest.mark.parametrize(
    ("make", "folder", "form"),
    [
        (lambda: qwen.model(qwen.QWEN36, DRAFTING), "qwen3.6-35b-a3b", "MTP-UD-Q4_K_M"),
        (lambda: qwen.model(qwen.FLASH_NEXT, WHOLE), "qwen3.8-flash-next", "UD-Q4_K_XL"),
        (lambda: gemma.model(WHOLE), "gemma-4-26b-a4b", "UD-Q4_K_M"),
    ],
    ids=["qwen3.6", "flash-next", "gemma4"],
)
def test_the_tensors_are_those_of_the_published_gguf(make, folder, form):
    path = ROOT.parent / "shared/models" / folder / f"tensors.gguf-{form}.RECONSTRUCTED.tsv"
    if not path.is_file():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the published file {path}")
    rows = [line.split("\t") for line in path.read_text().splitlines() if line[0] != "#"]
    published = {row[0]: tuple(map(int, row[2].split(",")))[::-1] for row in rows}
    assert {tensor.name: tensor.shape for tensor in make().tensors} == published


@pytest.mark.parametrize(
    ("name", "layers", "flags"),
    [
        ("qwen3.6", 2, ["--draft-head"]),
        ("flash-next", 4, ["--ngram-rows", "100", "--experts", "IQ2_XS"]),
        ("gemma4", 6, ["--mixed-experts"]),
        ("gpt-oss-20b", 2, []),
        ("qwen3-next", 2, []),
        ("inkling-2-mini", 8, []),
        ("glm-5.3-flash", 4, []),
        ("glm-4.7-flash", 2, []),
        ("deepseek-v4-flash", 2, []),
        ("deepseek-v4.1-flash", 3, ["--ngram-rows", "100"]),
    ],
)
def test_the_shortest_one_runs(spillway, tmp_path, name, layers, flags):
    model, tokens = tmp_path / "standin.gguf", tmp_path / "tokens.json"
    command = [sys.executable, "-m", "tools.standin", name, model, "--hollow", "experts", *flags]
    refusal = subprocess.run(
        [*command, "--layers", str(layers - 1)], cwd=ROOT, capture_output=True, check=False
    )
    assert f"--layers must be from {layers} to" in refusal.stderr.decode()
    subprocess.run([*command, "--layers", str(layers)], cwd=ROOT, check=True)
    tokens.write_text("[1000, 2000, 3000]")
    command = [spillway, "score", model, "--tokens-file", tokens, "--backend", "cpu", "--json"]
    report = json.loads(subprocess.check_output([*command, "--context", "64"]))
    model.unlink()
    # Random weights do about as well as a blind guess among 100,000 tokens or more.
    assert 8 < math.log(report["perplexity"]) < 20


def test_the_smallest_has_each_kind_of_layer_and_a_short_table(tmp_path):
    model = tmp_path / "standin.gguf"
    command = [sys.executable, "-m", "tools.standin", "flash-next", model, "--smallest"]
    subprocess.run([*command, "--hollow", "experts"], cwd=ROOT, check=True)
    with model.open("rb") as file:
        header = file.read(1 << 24)
    size = model.stat().st_size
    model.unlink()
    assert all(name in header for name in [b"blk.0.ssm_a", b"blk.1.ple_key", b"blk.3.indexer"])
    # Four layers' experts take 5.7 GB, and the whole table 28.8.
    assert b"blk.4." not in header and size < 7e9


def test_mixed_experts_come_in_three_sizes():
    layer_bytes = Counter()
    for tensor in qwen.model(qwen.QWEN36, WHOLE).tensors:
        if tensor.name.endswith("_exps.weight"):
            tensor.kind = mixed_kind(tensor, 40)
            layer_bytes[tensor.name.split(".")[1]] += stored_bytes(tensor) // qwen.QWEN36.experts
    assert Counter(layer_bytes.values()) == {1_769_472: 20, 2_039_808: 19, 2_555_904: 1}


@pytest.mark.parametrize("kind", [Kind.Q4_K, Kind.Q5_K, Kind.Q6_K, Kind.Q8_0, *GRIDS])
def test_an_experts_weights_are_alike_in_every_encoding(kind):
    (stored,) = Matrix("", (256, 512), 0.01, kind=kind).chunks(np.random.default_rng(0))
    weights = gguf.dequantize(stored.reshape(256, -1), kind)
    assert weights.std() == pytest.approx(0.01, rel=0.02)
    assert abs(weights.mean()) < 1e-4


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q4_K, Kind.Q5_K])
def test_columns_without_a_spread_are_zero_and_leave_their_neighbours_random(kind):
    has_spread = np.arange(16) % 3 == 1
    matrix = Matrix("", (256, 512), 0.01 * has_spread, kind=kind)
    (stored,) = matrix.chunks(np.random.default_rng(0))
    runs = gguf.dequantize(stored.reshape(256, -1), kind).reshape(256, 16, -1)
    assert runs.std(axis=(0, 2)) == pytest.approx(0.01 * has_spread, rel=0.05)
