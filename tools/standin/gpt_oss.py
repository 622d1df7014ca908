"""gpt-oss 20B and 120B, stored as they are published: MXFP4 experts, and the rest in Q8_0."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from . import vocabulary
from .family import Model, Options
from .stream import AVERAGE_SIZE, Stream, filled, recency
from .tensors import Floats, Kind, Matrix, Tensor

TOKENS, WIDTH, EXPERT_WIDTH, PICKS = 201_088, 2880, 2880, 4
HEADS, KEY_VALUE_HEADS, HEAD_WIDTH = 64, 8, 64
ROPE_BASE, YARN_FACTOR = 150_000.0, 32.0


def layer(stream: Stream, at: str, experts: int) -> Iterator[Tensor]:
    queries, keys = HEADS * HEAD_WIDTH, KEY_VALUE_HEADS * HEAD_WIDTH
    # YaRN lengthens both queries and keys.
    scale = (1 + 0.1 * math.log(YARN_FACTOR)) ** 2 / math.sqrt(HEAD_WIDTH)
    head = recency(HEAD_WIDTH, HEAD_WIDTH, ROPE_BASE, scale)
    yield Floats(at + "attn_norm.weight", stream.norm())
    for side, heads in [("q", HEADS), ("k", KEY_VALUE_HEADS)]:
        yield Matrix(f"{at}attn_{side}.weight", (heads * HEAD_WIDTH, WIDTH), 0)
        yield Floats(f"{at}attn_{side}.bias", np.tile(head, heads))
    yield stream.of_token(at + "attn_v.weight", keys)
    yield filled(at + "attn_v.bias", 0, keys)
    yield filled(at + "attn_sinks.weight", 0, HEADS)
    spread = stream.writing(stream.grow() / AVERAGE_SIZE, queries)
    yield Matrix(at + "attn_output.weight", (WIDTH, queries), spread)
    yield filled(at + "attn_output.bias", 0, WIDTH)
    yield Floats(at + "post_attention_norm.weight", stream.norm())
    yield stream.router(at, experts, Kind.F32)
    yield filled(at + "ffn_gate_inp.bias", 0, experts)
    yield from stream.feed_forward(
        at + "ffn_{}_exps.weight", experts, EXPERT_WIDTH, kind=Kind.MXFP4
    )
    for part, rows in [("gate", EXPERT_WIDTH), ("up", EXPERT_WIDTH), ("down", WIDTH)]:
        yield filled(f"{at}ffn_{part}_exps.bias", 0, experts, rows)


def tensors(layers: int, experts: int) -> Iterator[Tensor]:
    stream = Stream(WIDTH)
    yield stream.embedding(TOKENS)
    for number in range(layers):
        yield from layer(stream, f"blk.{number}.", experts)
    yield Floats("output_norm.weight", stream.norm())
    yield Matrix("output.weight", (TOKENS, WIDTH), stream.reading(1.4, 1.4))


def model(layers: int, experts: int, options: Options) -> Model:
    layers = options.layers or layers
    settings = {
        "block_count": layers,
        "context_length": 131_072,
        "embedding_length": WIDTH,
        "feed_forward_length": EXPERT_WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KEY_VALUE_HEADS,
        "attention.key_length": HEAD_WIDTH,
        "attention.value_length": HEAD_WIDTH,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": ROPE_BASE,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": YARN_FACTOR,
        "rope.scaling.original_context_length": 4096,
        "expert_count": experts,
        "expert_used_count": PICKS,
        "expert_feed_forward_length": EXPERT_WIDTH,
    }
    stored = [
        replace(tensor, kind=Kind.Q8_0) if tensor.kind in (Kind.Q4_0, Kind.Q4_K) else tensor
        for tensor in tensors(layers, experts)
    ]
    return Model("gpt-oss", settings, vocabulary.HARMONY.metadata(TOKENS), stored)
