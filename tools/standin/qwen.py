"""Qwen3-Next, Qwen3.6 and Qwen3.8-Flash-Next: three gated delta layers to each attention layer."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import vocabulary
from .family import Model, Options
from .stream import AVERAGE_SIZE, FASTEST_RATE, SLOWEST_RATE, Stream, filled, recency
from .tensors import Floats, Kind, Matrix, Tensor

ATTENTION_INTERVAL = 4
KEY_VALUE_HEADS, HEAD_WIDTH, ROTATED, ROPE_BASE = 2, 256, 64, 1e7
DELTA_KEY_HEADS, DELTA_WIDTH, TAPS = 16, 128, 4
# Flash-Next's own.
STREAMS, STREAM_RANK = 4, 320
INDEX_HEADS, INDEX_WIDTH, INDEX_GROUP, INDEX_BUDGET = 4, 128, 4, 2048
NGRAM_LAYER, NGRAM_HEADS, NGRAM_WIDTH = 1, 16, 160
# Any odd numbers of 45 bits.
NGRAM_MULTIPLIERS = [0x1A2B_3C4D_5E6F, 0x1357_9BDF_2469, 0x1F0E_2D3C_4B5B]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    delta_heads: int
    experts: int
    picks: int
    expert_width: int
    # Whether it has several residual streams, sparse attention and an n-gram table.
    flash: bool
    architecture: str
    tokens: int = 248_320

    @property
    def float_kind(self) -> Kind:
        """Of the matrices that are not quantized."""
        return Kind.BF16 if self.flash else Kind.F32


QWEN36 = Shape(40, 2048, 16, 32, 256, 8, 512, flash=False, architecture="qwen35moe")
FLASH_NEXT = Shape(48, 2560, 24, 48, 512, 10, 640, flash=True, architecture="qwen4exp")
QWEN3_NEXT = replace(
    QWEN36, layers=48, experts=512, picks=10, architecture="qwen3next", tokens=151_936
)


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def norm(shape: Shape, stream: Stream, plain: str, joined: str) -> Iterator[Tensor]:
    """The norm before a block, or the hyper-connection that takes its place."""
    if not shape.flash:
        yield Floats(plain + ".weight", stream.norm())
        return
    # The streams stay nearly alike: each is read with a gate of a half, and written with one.
    wide = STREAMS * shape.width
    yield Floats(joined + "_norm.weight", np.tile(2 * stream.norm(), STREAMS))
    yield Matrix(joined + "_down.weight", (STREAM_RANK, wide), wide**-0.5)
    yield Matrix(joined + "_up.weight", (wide, STREAM_RANK), 0.2 * STREAM_RANK**-0.5)
    if joined.endswith(("attn", "ffn")):
        yield Matrix(joined + "_inject.weight", (STREAMS, wide), 0.1 * wide**-0.5, kind=Kind.BF16)


def delta(shape: Shape, stream: Stream, at: str) -> Iterator[Tensor]:
    """With one query and one key for all tokens, each head is a moving average at its own rate."""
    keys, values = DELTA_KEY_HEADS * DELTA_WIDTH, shape.delta_heads * DELTA_WIDTH
    is_value = np.arange(2 * keys + values) >= 2 * keys
    # The values are small enough for SiLU to be nearly linear, and their bias cancels its mean.
    spread, bias = np.outer(is_value, stream.reading(token=0.4)), np.where(is_value, -0.08, 1)
    yield Matrix(at + "attn_qkv.weight", (len(is_value), shape.width), spread, bias)
    yield stream.constant(at + "attn_gate.weight", np.ones(values))
    yield Floats(at + "ssm_conv1d.weight", np.tile(np.eye(TAPS)[-1], (len(is_value), 1)))
    rates = np.geomspace(SLOWEST_RATE, FASTEST_RATE, shape.delta_heads)
    betas = np.log(rates / (1 - rates))
    if shape.architecture == "qwen3next":
        # Each key head's betas, and then its alphas.
        betas = betas.reshape(DELTA_KEY_HEADS, -1)
        is_alpha = np.hstack([np.zeros_like(betas), np.ones_like(betas)]).ravel()
        spread = np.outer(is_alpha, stream.reading(0.7, 0.7))
        bias = np.hstack([betas, np.zeros_like(betas)]).ravel()
        yield Matrix(at + "ssm_ba.weight", (len(bias), shape.width), spread, bias)
    else:
        yield stream.constant(at + "ssm_beta.weight", betas, shape.float_kind)
        yield stream.mixed(at + "ssm_alpha.weight", shape.delta_heads, kind=shape.float_kind)
    yield filled(at + "ssm_dt.bias", 0, shape.delta_heads)
    yield filled(at + "ssm_a", -0.001, shape.delta_heads)
    # At one, SiLU and the sigmoid agree.
    yield filled(at + "ssm_norm.weight", 1 / sigmoid(1), DELTA_WIDTH)
    yield Matrix(
        at + "ssm_out.weight", (shape.width, values), stream.writing(stream.grow(), values)
    )


def attention(shape: Shape, stream: Stream, at: str) -> Iterator[Tensor]:
    queries, keys = shape.heads * HEAD_WIDTH, KEY_VALUE_HEADS * HEAD_WIDTH
    yield stream.constant(at + "attn_q.weight", np.ones(2 * queries))
    yield stream.constant(at + "attn_k.weight", np.ones(keys))
    yield stream.of_token(at + "attn_v.weight", keys)
    for side in "qk":
        weights = recency(HEAD_WIDTH, ROTATED, ROPE_BASE, HEAD_WIDTH**-0.5)
        yield Floats(f"{at}attn_{side}_norm.weight", weights)
    spread = stream.writing(stream.grow() / AVERAGE_SIZE / sigmoid(1), queries)
    yield Matrix(at + "attn_output.weight", (shape.width, queries), spread)
    if shape.flash:
        for side, heads in [("q", INDEX_HEADS), ("k", 1)]:
            yield stream.mixed(
                f"{at}indexer.{side}_proj.weight", heads * INDEX_WIDTH, kind=Kind.BF16
            )
            yield filled(f"{at}indexer.{side}_norm.weight", 1, INDEX_WIDTH)


def layer(shape: Shape, stream: Stream, at: str, attends: bool) -> Iterator[Tensor]:
    yield from norm(shape, stream, at + "attn_norm", at + "hc_attn")
    yield from attention(shape, stream, at) if attends else delta(shape, stream, at)
    yield from norm(shape, stream, at + "post_attention_norm", at + "hc_ffn")
    yield stream.router(at, shape.experts, shape.float_kind)
    yield from stream.feed_forward(at + "ffn_{}_exps.weight", shape.experts, shape.expert_width)
    yield filled(at + "ffn_gate_inp_shexp.weight", 0, shape.width)
    yield from stream.feed_forward(at + "ffn_{}_shexp.weight", shape.expert_width)


def ngrams(shape: Shape, stream: Stream, at: str, rows: int) -> Iterator[Tensor]:
    wide, inputs = STREAMS * shape.width, NGRAM_HEADS * NGRAM_WIDTH
    yield Matrix("per_layer_token_embd.weight", (rows, NGRAM_WIDTH), 1, kind=Kind.IQ4_NL)
    yield Matrix(at + "ple_key.weight", (wide, inputs), inputs**-0.5)
    spread = stream.writing(stream.feed_forward_size(), inputs)
    yield Matrix(at + "ple_value.weight", (shape.width, inputs), spread)
    for part in ["key", "query", "conv"]:
        yield filled(f"{at}ple_norm_{part}.weight", 1, wide)
    yield filled(at + "ple_conv1d.weight", 0.02, wide, TAPS)


def draft_head(shape: Shape, trunk: Stream, at: str) -> Iterator[Tensor]:
    """It starts a stream of its own, from the next token's embedding and the trunk's context."""
    stream = Stream(shape.width, variance=1)
    yield Floats(at + "nextn.enorm.weight", Stream(shape.width).norm())
    hidden = np.tile(trunk.norm(), STREAMS) if shape.flash else np.ones(shape.width)
    yield Floats(at + "nextn.hnorm.weight", hidden)
    token = np.outer(stream.bands(0, 1, 0), stream.reading(token=1))
    context = np.outer(stream.bands(0, 0, 1), stream.reading(context=1))
    spread, bias = np.hstack([token, context]), stream.bands(1, 0, 0)
    yield Matrix(at + "nextn.eh_proj.weight", (shape.width, 2 * shape.width), spread, bias)
    yield from layer(shape, stream, at, attends=True)
    yield from norm(shape, stream, at + "nextn.shared_head_norm", at + "nextn.hc_head")


def tensors(shape: Shape, has_draft_head: bool, table_rows: int) -> Iterator[Tensor]:
    stream = Stream(shape.width)
    yield stream.embedding(shape.tokens)
    for number in range(shape.layers):
        at = f"blk.{number}."
        if shape.flash and number == NGRAM_LAYER:
            yield from ngrams(shape, stream, at, table_rows)
        yield from layer(shape, stream, at, attends=(number + 1) % ATTENTION_INTERVAL == 0)
    yield from norm(shape, stream, "output_norm", "output_hc")
    yield Matrix("output.weight", (shape.tokens, shape.width), stream.reading(1.4, 1.4))
    if has_draft_head:
        yield from draft_head(shape, stream, f"blk.{shape.layers}.")


def primes(first: int, count: int) -> np.ndarray:
    numbers = itertools.count(max(first, 2))
    found = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    return np.array(list(itertools.islice(found, count)))


def flash_settings(layers: int, drafts: int, head_rows: np.ndarray) -> dict[str, Any]:
    attends = [(number + 1) % ATTENTION_INTERVAL == 0 for number in range(layers)] + [True] * drafts
    return {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": STREAM_RANK,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_WIDTH,
        "attention.indexer.top_k": INDEX_BUDGET,
        "attention.compress_ratios": [INDEX_GROUP * flag for flag in attends],
        "embedding_length_per_layer_input": NGRAM_WIDTH,
        "ple.layers": [NGRAM_LAYER],
        "ple.ngram_size": len(NGRAM_MULTIPLIERS),
        "ple.heads_per_ngram": NGRAM_HEADS // (len(NGRAM_MULTIPLIERS) - 1),
        "ple.conv_kernel": TAPS,
        "ple.eos_token_id": vocabulary.QWEN.id("<|endoftext|>"),
        "ple.image_token_id": vocabulary.QWEN.id("<|image_pad|>"),
        "ple.layer_multipliers": np.array(NGRAM_MULTIPLIERS),
        "ple.head_offsets": head_rows.cumsum() - head_rows,
        "ple.head_vocab_sizes": head_rows,
    }


def model(shape: Shape, options: Options) -> Model:
    shape, drafts = replace(shape, layers=options.layers or shape.layers), int(options.draft_head)
    settings: dict[str, Any] = {
        "block_count": shape.layers + drafts,
        "context_length": 262_144,
        "embedding_length": shape.width,
        "full_attention_interval": ATTENTION_INTERVAL,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": KEY_VALUE_HEADS,
        "attention.key_length": HEAD_WIDTH,
        "attention.value_length": HEAD_WIDTH,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": ROTATED,
        "rope.freq_base": ROPE_BASE,
        "expert_count": shape.experts,
        "expert_used_count": shape.picks,
        "expert_feed_forward_length": shape.expert_width,
        "expert_shared_feed_forward_length": shape.expert_width,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_WIDTH,
        "ssm.group_count": DELTA_KEY_HEADS,
        "ssm.time_step_rank": shape.delta_heads,
        "ssm.inner_size": shape.delta_heads * DELTA_WIDTH,
    }
    words = replace(vocabulary.QWEN, kind="qwen2")
    if shape.architecture != "qwen3next":
        words, settings["rope.dimension_sections"] = vocabulary.QWEN, [11, 11, 10, 0]
    if drafts:
        settings["nextn_predict_layers"] = drafts
    head_rows = primes(options.ngram_rows, NGRAM_HEADS)
    if shape.flash:
        settings |= flash_settings(shape.layers, drafts, head_rows)
    table_rows = int(head_rows.sum() + -head_rows.sum() % 128)
    stored = list(tensors(shape, options.draft_head, table_rows))
    return Model(shape.architecture, settings, words.metadata(shape.tokens), stored)
