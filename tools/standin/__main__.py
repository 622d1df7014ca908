"""Writes a GGUF with a real model's shapes and random weights.

See docs/contributing/standins.md.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import deepseek, gemma, glm4, glm5, gpt_oss, inkling, qwen
from .family import Model, Options
from .mixed import mixed_kind
from .tensors import GRIDS, Kind, Tensor, stored_bytes, write

MODELS: dict[str, Callable[[Options], Model]] = {
    "qwen3.6": partial(qwen.model, qwen.QWEN36),
    "flash-next": partial(qwen.model, qwen.FLASH_NEXT),
    "qwen3-next": partial(qwen.model, qwen.QWEN3_NEXT),
    "glm-5.3-flash": glm5.model,
    "deepseek-v4-flash": partial(deepseek.model, deepseek.V4),
    "deepseek-v4.1-flash": partial(deepseek.model, deepseek.V41),
    "gemma4": gemma.model,
    "glm-4.7-flash": glm4.model,
    "gpt-oss-20b": partial(gpt_oss.model, 24, 32),
    "gpt-oss-120b": partial(gpt_oss.model, 36, 128),
    "inkling-2-mini": inkling.model,
}
# These cannot be loaded without a layer of each kind.
MINIMUM_LAYERS = {
    "deepseek-v4.1-flash": 3,
    "flash-next": qwen.ATTENTION_INTERVAL,
    "gemma4": gemma.GLOBAL_INTERVAL,
    "inkling-2-mini": inkling.FEWEST_LAYERS,
    "glm-5.3-flash": glm5.ATTENTION_INTERVAL,
}
# These can, but need so many for `--smallest`.
SMALLEST_LAYERS = {"qwen3.6": qwen.ATTENTION_INTERVAL, "qwen3-next": qwen.ATTENTION_INTERVAL}
MAXIMUM_LAYERS = 64
NGRAM_ROWS = {"flash-next": 20_000_000, "deepseek-v4.1-flash": 16_000_000}
SMALLEST_NGRAM_ROWS = 1000
# llama.cpp counts the table's rows in 31 bits.
MAXIMUM_NGRAM_ROWS = 40_000_000


def part(tensor: Tensor) -> str:
    if tensor.name.endswith("_exps.weight"):
        return "experts"
    return "table" if tensor.name == "per_layer_token_embd.weight" else "other"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.standin", description=__doc__)
    add = parser.add_argument
    add("model", choices=MODELS)
    add("output", type=Path)
    depth = parser.add_mutually_exclusive_group().add_argument
    depth("--layers", type=int, help="fewer than the real model has, to fit a disk")
    depth("--smallest", action="store_true", help="the fewest layers and rows with every feature")
    add("--draft-head", action="store_true", help="add the draft layer of qwen3.6 or flash-next")
    add("--dense-8bit", action="store_true", help="Q8_0 in the layers, as popular GGUFs have")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--mixed-experts", action="store_true", help="experts of three sizes, by layer")
    either("--experts", choices=[kind.name for kind in GRIDS], help="experts of fewer bits")
    add("--ngram-rows", type=int, help="for each head of an n-gram table")
    add(
        "--hollow",
        choices=["experts", "table"],
        action="append",
        default=[],
        help="leave these as a hole in the file: good for measuring memory, but not speed",
    )
    given = parser.parse_args()
    fewest = MINIMUM_LAYERS.get(given.model, 2)
    if given.smallest:
        given.layers = SMALLEST_LAYERS.get(given.model, fewest)
    if given.ngram_rows is None:
        given.ngram_rows = SMALLEST_NGRAM_ROWS if given.smallest else NGRAM_ROWS.get(given.model, 1)
    if given.layers is not None and not fewest <= given.layers <= MAXIMUM_LAYERS:
        parser.error(f"--layers must be from {fewest} to {MAXIMUM_LAYERS} for {given.model}")
    if not 1 <= given.ngram_rows <= MAXIMUM_NGRAM_ROWS:
        parser.error(f"--ngram-rows must be from 1 to {MAXIMUM_NGRAM_ROWS}")
    if given.draft_head and given.model not in ("qwen3.6", "flash-next"):
        parser.error(f"{given.model} has no draft head")
    if (given.mixed_experts or given.experts) and given.model.startswith(("gpt-oss", "deepseek")):
        parser.error(f"{given.model}'s experts are always MXFP4")
    if given.output.exists():
        parser.error(f"{given.output} exists. Remove it, or give another path")
    return given


def main() -> None:
    given = arguments()
    options = Options(given.layers, given.draft_head, given.ngram_rows, given.smallest)
    model = MODELS[given.model](options)
    for tensor in model.tensors:
        in_layer = tensor.name.startswith("blk.") and part(tensor) == "other"
        if given.dense_8bit and in_layer and tensor.kind in (Kind.Q4_0, Kind.Q4_K):
            tensor.kind = Kind.Q8_0
        if given.mixed_experts and part(tensor) == "experts":
            tensor.kind = mixed_kind(tensor, model.settings["block_count"])
        if given.experts and part(tensor) == "experts" and tensor.kind == Kind.Q4_K:
            tensor.kind = Kind[given.experts]
    metadata = {"general.name": f"{given.model} stand-in (random weights)"} | model.tokenizer
    metadata |= {f"{model.architecture}.{key}": value for key, value in model.settings.items()}
    holes = {tensor.name for tensor in model.tensors if part(tensor) in given.hollow}
    try:
        write(given.output, model.architecture, metadata, model.tensors, holes)
    except OSError as error:
        raise SystemExit(f"cannot write {given.output}: {error.strerror}") from None
    size = sum(map(stored_bytes, model.tensors))
    print(f"Wrote {given.output}: {size / 1e9:.2f} GB of random weights.")


main()
