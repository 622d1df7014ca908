"""DeepSeek V4-Flash and V4.1-Flash: compressed attention among four streams, and MXFP4 experts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import vocabulary
from .family import Model, Options
from .stream import AVERAGE_SIZE, Stream, filled, recency
from .tensors import BIAS_COLUMNS, RUN, Floats, Kind, Matrix, Tensor

TOKENS, PICKS, STREAMS = 129_280, 6, 4
HEADS, LATENT, ROTATED, GROUPS, OUTPUT_RANK, INDEX_WIDTH = 64, 512, 64, 8, 1024, 128
BASE, COMPRESSED_BASE = 10_000.0, 160_000.0
ORDER, HEADS_PER_ORDER, NGRAM_WIDTH = 4, 8, 256
NGRAM_HEADS = (ORDER - 1) * HEADS_PER_ORDER

# A latent is a run that only compressed rows fill, then the token's floats, then rotated ones.
IS_LEVEL = np.arange(LATENT) < RUN
IS_VALUE = ~IS_LEVEL & (np.arange(LATENT) < LATENT - ROTATED)
# How far a compressed row's score lies under the newest token's, for groups of 128 and for others.
# At a few thousand tokens the rows then have about a third of the attention.
HEAVY_DROP, SPARSE_DROP = 3.0, 6.0


@dataclass(frozen=True)
class Shape:
    architecture: str
    width: int
    query_rank: int
    experts: int
    expert_width: int
    index_heads: int
    epsilon: float
    ratios: tuple[int, ...]
    hashed_layers: int = 0
    key_sources: tuple[int, ...] = ()
    pick_sources: tuple[int, ...] = ()
    # The layer that picks candidate blocks, and how many.
    blocks: tuple[int, int] | None = None
    engram_layers: tuple[int, ...] = ()

    def first(self, layers: int) -> "Shape":
        """More than the real model has repeat its last two."""
        ratios = (self.ratios + self.ratios[-2:] * layers)[:layers]
        lists: dict[str, Any] = {
            name: tuple(layer for layer in getattr(self, name) if layer < layers)
            for name in ("key_sources", "pick_sources", "engram_layers")
        }
        blocks = self.blocks if self.blocks and self.blocks[0] < layers else None
        hashed_layers = min(self.hashed_layers, layers)
        return replace(self, ratios=ratios, hashed_layers=hashed_layers, blocks=blocks, **lists)


V4 = Shape("deepseek4", 4096, 1024, 256, 2048, 64, 1e-6, (0, 0, *[4, 128] * 20, 4), 3)
V41 = replace(
    Shape("deepseek41", 5120, 1280, 384, 2304, 32, 1e-20, (0, 0, *[2] * 18, *[1] * 20)),
    key_sources=(2, 8, 14, 20),
    pick_sources=(2, 8, 14, 20, 24, 28, 32, 36),
    blocks=(20, 2048),
    engram_layers=(1, 14),
)
# A layer with all its experts takes 3.4 or 7.2 GB. So few blocks are a choice from 577 tokens on.
SMALLEST = {
    V4: replace(V4, experts=32, ratios=(0, 4, 128), hashed_layers=1),
    V41: replace(
        V41,
        experts=32,
        ratios=(0, 2, 1, 1, 1),
        key_sources=(1, 2),
        pick_sources=(1, 2, 3),
        blocks=(2, 72),
        engram_layers=(1, 3),
    ),
}


def connection(stream: Stream, stem: str, weights: int) -> Iterator[Tensor]:
    """A block reads about the mean of the streams, and adds about its result to each."""
    spread = np.tile(stream.reading(0.1, 0.1), STREAMS)
    yield Matrix(stem + "fn.weight", (weights, STREAMS * stream.width), spread, kind=Kind.F32)
    bases = np.random.default_rng(list(stem.encode())).normal(size=weights)
    bases[: 2 * STREAMS] = 0
    yield Floats(stem + "base.weight", bases)
    yield filled(stem + "scale.weight", 1, min(3, weights // STREAMS))


def latent(stream: Stream, name: str, constants: np.ndarray, parts: int = 1) -> Matrix:
    spread = np.outer(np.tile(IS_VALUE, parts), stream.reading(token=1))
    return Matrix(name, (parts * LATENT, stream.width), spread, np.tile(constants, parts))


def size(constants: np.ndarray, random_size: float) -> float:
    """That of a latent or a query, which its norm divides by."""
    return math.sqrt(np.mean(constants**2 + IS_VALUE * random_size**2))


def pooling(stream: Stream, at: str, width: int, ratio: int) -> Iterator[Tensor]:
    inputs = 2 * width if ratio == 4 else width
    if ratio > 1:
        yield stream.mixed(at + "gate.weight", inputs)
    if ratio > 2:
        random = np.random.default_rng(list(at.encode()))
        yield Floats(at + "ape.weight", random.normal(size=(ratio, inputs)))


def compressor(stream: Stream, at: str, ratio: int, score: float) -> Iterator[Tensor]:
    """Its rows have about that `score` at any distance."""
    yield latent(stream, at + "kv.weight", IS_LEVEL * 1.0, 2 if ratio == 4 else 1)
    yield from pooling(stream, at, LATENT, ratio)
    # Under gates of about one, a mean of so many tokens is about this large.
    pooled = min(1, 2 / math.sqrt(2 * ratio if ratio == 4 else ratio))
    weights = np.where(IS_LEVEL, score * math.sqrt(LATENT) / RUN, 1 / pooled)
    yield Floats(at + "norm.weight", weights * size(IS_LEVEL * 1.0, pooled))


def indexer(shape: Shape, stream: Stream, layer: int) -> Iterator[Tensor]:
    at, ratio = f"blk.{layer}.indexer", shape.ratios[layer]
    if ratio == 4:
        yield stream.mixed(at + "_compressor_kv.weight", 2 * INDEX_WIDTH)
        yield from pooling(stream, at + "_compressor_", INDEX_WIDTH, ratio)
        yield filled(at + "_compressor_norm.weight", 1, INDEX_WIDTH)
    if layer in shape.key_sources:
        yield Matrix(at + ".attn_k.weight", (INDEX_WIDTH, LATENT), IS_VALUE[::RUN] * LATENT**-0.5)
        yield filled(at + ".k_norm.weight", 1, INDEX_WIDTH)
    if ratio == 4 or layer in shape.pick_sources:
        queries = (shape.index_heads * INDEX_WIDTH, shape.query_rank)
        yield Matrix(at + ".attn_q_b.weight", queries, shape.query_rank**-0.5)
        yield stream.mixed(at + ".proj.weight", shape.index_heads)


def attention(shape: Shape, stream: Stream, layer: int) -> Iterator[Tensor]:
    """The rotated floats make the window a moving average, and the others add to each score."""
    at, ratio, rank = f"blk.{layer}.attn_", shape.ratios[layer], shape.query_rank
    halves = recency(ROTATED, ROTATED, COMPRESSED_BASE if ratio else BASE, LATENT**-0.5)
    key = np.pad(halves.reshape(2, -1).T.ravel(), (LATENT - ROTATED, 0))
    newest, query = float(key @ key) * LATENT**-0.5, key + IS_LEVEL
    # Like the stream, the low-rank query starts with ones.
    is_one = np.arange(rank) < BIAS_COLUMNS
    spread = np.outer(~is_one, stream.reading(0.7, 0.7))
    yield Matrix(at + "q_a.weight", (rank, stream.width), spread, is_one * 1.0)
    yield filled(at + "q_a_norm.weight", 1, rank)
    spread = np.outer(np.tile(IS_VALUE, HEADS), ~is_one[::RUN]) * 0.5 / (rank - BIAS_COLUMNS) ** 0.5
    yield Matrix(at + "q_b.weight", (HEADS * LATENT, rank), spread, np.tile(query, HEADS))
    # V4 norms each query, and its keys make up for that.
    gain = size(query, 0.5) if shape.architecture == V4.architecture else 1
    yield latent(stream, at + "kv.weight", key)
    yield Floats(at + "kv_a_norm.weight", np.where(IS_VALUE, 1, gain) * size(key, 1))
    yield filled(at + "sinks.weight", newest - 1, HEADS)
    if ratio > 2 or layer in shape.key_sources:
        drop = HEAVY_DROP if ratio == 128 else SPARSE_DROP
        yield from compressor(stream, at + "compressor_", ratio, (newest - drop) * gain)
    yield from indexer(shape, stream, layer)
    is_value, ranks = np.tile(IS_VALUE, HEADS // GROUPS), GROUPS * OUTPUT_RANK
    spread = is_value[::RUN] / math.sqrt(is_value.sum())
    yield Matrix(at + "output_a.weight", (ranks, len(is_value)), spread)
    spread = stream.writing(stream.grow() / AVERAGE_SIZE, ranks)
    yield Matrix(at + "output_b.weight", (stream.width, ranks), spread)


def experts(shape: Shape, stream: Stream, layer: int) -> Iterator[Tensor]:
    at, random = f"blk.{layer}.", np.random.default_rng(layer)
    yield stream.router(at, shape.experts, Kind.F32)
    if layer < shape.hashed_layers:
        table = random.random((TOKENS, shape.experts), np.float32).argpartition(PICKS)[:, :PICKS]
        yield Floats(at + "ffn_gate_tid2eid.weight", table.copy(), Kind.I32)
    else:
        yield Floats(at + "exp_probs_b.bias", random.normal(0, 0.02, shape.experts))
    stacks = at + "ffn_{}_exps.weight"
    yield from stream.feed_forward(stacks, shape.experts, shape.expert_width, kind=Kind.MXFP4)
    yield from stream.feed_forward(at + "ffn_{}_shexp.weight", shape.expert_width)


def engram(stream: Stream, at: str) -> Iterator[Tensor]:
    inputs = NGRAM_HEADS * NGRAM_WIDTH
    keys = np.full((STREAMS * stream.width, 1), inputs**-0.5)
    spread = np.vstack([keys, stream.writing(2 * stream.feed_forward_size(), inputs)])
    yield Matrix(at + "engram_kv.weight", (len(spread), inputs), spread)
    yield filled(at + "engram_gate.weight", 1, STREAMS, stream.width)


def tensors(shape: Shape, ngram_rows: int) -> Iterator[Tensor]:
    stream = Stream(shape.width)
    yield stream.embedding(TOKENS)
    for layer in range(len(shape.ratios)):
        at = f"blk.{layer}."
        if layer in shape.engram_layers:
            yield from engram(stream, at)
        for name, block in [("attn", attention), ("ffn", experts)]:
            yield from connection(stream, f"{at}hc_{name}_", (2 + STREAMS) * STREAMS)
            yield Floats(f"{at}{name}_norm.weight", stream.norm())
            yield from block(shape, stream, layer)
    if shape.architecture == V4.architecture:
        yield from connection(stream, "output_hc_", STREAMS)
    yield Floats("output_norm.weight", stream.norm())
    yield Matrix("output.weight", (TOKENS, shape.width), stream.reading(1.4, 1.4))
    if shape.engram_layers:
        rows = len(shape.engram_layers) * NGRAM_HEADS * ngram_rows
        yield Matrix("per_layer_token_embd.weight", (rows, NGRAM_WIDTH), 1)


def sharing_settings(shape: Shape, ngram_rows: int) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "attention.kv_source_layers": list(shape.key_sources),
        "attention.indexer.source_layers": list(shape.pick_sources),
    }
    if shape.blocks:
        settings |= {
            "attention.indexer.candidate_source_layer": np.int32(shape.blocks[0]),
            "attention.indexer.candidate_top_k_blocks": shape.blocks[1],
            "attention.indexer.candidate_block_size": 8,
        }
    heads, orders = (len(shape.engram_layers) * each for each in (NGRAM_HEADS, ORDER))
    return settings | {
        "ple.layers": list(shape.engram_layers),
        "ple.ngram_size": ORDER,
        "ple.heads_per_ngram": HEADS_PER_ORDER,
        "embedding_length_per_layer_input": NGRAM_WIDTH,
        "ple.layer_multipliers": np.random.default_rng(0).integers(1 << 44, size=orders) * 2 + 1,
        "ple.head_offsets": np.arange(heads) * ngram_rows,
        # Different counts give an order's heads different rows.
        "ple.head_vocab_sizes": np.maximum(ngram_rows - np.arange(heads), 2),
        "engram.pad_token_id": 2,
        "engram.token_map": [token * 3 // 4 for token in range(TOKENS)],
    }


def model(real: Shape, options: Options) -> Model:
    shape = SMALLEST[real] if options.smallest else real.first(options.layers or len(real.ratios))
    layers = len(shape.ratios)
    settings = {
        "block_count": layers,
        "context_length": 1_048_576,
        "embedding_length": shape.width,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": LATENT,
        "attention.value_length": LATENT,
        "attention.layer_norm_rms_epsilon": shape.epsilon,
        "attention.q_lora_rank": shape.query_rank,
        "attention.sliding_window": 128,
        "attention.output_group_count": GROUPS,
        "attention.output_lora_rank": OUTPUT_RANK,
        "attention.compress_ratios": list(shape.ratios),
        "attention.compress_rope_freq_base": COMPRESSED_BASE,
        "attention.indexer.head_count": shape.index_heads,
        "attention.indexer.key_length": INDEX_WIDTH,
        "attention.indexer.top_k": 512,
        "rope.dimension_count": ROTATED,
        "rope.freq_base": BASE,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65_536,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "hash_layer_count": shape.hashed_layers,
        "expert_count": shape.experts,
        "expert_used_count": PICKS,
        "expert_gating_func": 4,
        "expert_feed_forward_length": shape.expert_width,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": [10.0] * layers,
    }
    if shape.key_sources:
        settings |= sharing_settings(shape, options.ngram_rows)
    stored = list(tensors(shape, options.ngram_rows))
    return Model(shape.architecture, settings, vocabulary.QWEN.metadata(TOKENS), stored)
