"""GLM-5.3-Flash: three delta layers to each with sparse latent attention, in four streams."""

import math
from collections.abc import Iterator

import numpy as np

from . import vocabulary
from .family import Model, Options
from .stream import FASTEST_RATE, SLOWEST_RATE, Stream, filled
from .tensors import Floats, Kind, Matrix, Tensor

TOKENS, LAYERS, WIDTH, HEADS = 154_880, 45, 4096, 64
DENSE_LAYERS, DENSE_WIDTH, LIMIT = 3, 12_288, 10.0
EXPERTS, PICKS, EXPERT_WIDTH = 288, 8, 2048
ATTENTION_INTERVAL, QUERY_RANK, LATENT_WIDTH, HEAD_WIDTH = 4, 1536, 512, 256
INDEX_HEADS, INDEX_WIDTH, INDEX_GROUP, INDEX_BUDGET = 32, 128, 4, 2048
DELTA_WIDTH, TAPS, STREAMS = 128, 4, 4


def connection(at: str) -> Iterator[Tensor]:
    """Each stream is written with a gate near one, and keeps most of itself."""
    wide = STREAMS * WIDTH
    base = np.concatenate([np.zeros(2 * STREAMS), 2 * np.eye(STREAMS).ravel()])
    yield Matrix(at + "fn.weight", (len(base), wide), wide**-0.5, kind=Kind.F32)
    yield Floats(at + "base.weight", base)
    yield Floats(at + "scale.weight", np.array([0.8, 0.3, 0.6]))


def delta(stream: Stream, at: str) -> Iterator[Tensor]:
    """With one query and one key for all tokens, each head is a moving average at its own rate."""
    channels = HEADS * DELTA_WIDTH
    for side in "qk":
        yield stream.constant(f"{at}attn_{side}.weight", np.ones(channels))
    # The values are small enough for SiLU to be nearly linear, and their bias cancels its mean.
    yield Matrix(at + "attn_v.weight", (channels, WIDTH), stream.reading(token=0.4), -0.08)
    for side in "qkv":
        yield Floats(f"{at}ssm_conv1d_{side}.weight", np.tile(np.eye(TAPS)[-1], (channels, 1, 1)))
    rates = np.geomspace(SLOWEST_RATE, FASTEST_RATE, HEADS)
    yield stream.constant(at + "ssm_beta.weight", np.log(rates / (1 - rates)))
    for part, size in [("f", 1), ("g", 0.3)]:
        yield stream.mixed(f"{at}ssm_{part}_a.weight", DELTA_WIDTH)
        yield Matrix(f"{at}ssm_{part}_b.weight", (channels, DELTA_WIDTH), size * DELTA_WIDTH**-0.5)
    # A channel loses about 2% with each token.
    yield filled(at + "ssm_dt.bias", -6, channels)
    yield filled(at + "ssm_a", -1, HEADS)
    # The gate is near a half.
    yield filled(at + "ssm_norm.weight", 2, DELTA_WIDTH)
    spread = stream.writing(stream.grow(), channels)
    yield Matrix(at + "attn_output.weight", (WIDTH, channels), spread)


def attention(stream: Stream, at: str) -> Iterator[Tensor]:
    """Without rotation it cannot prefer recent tokens, so it adds little to the context."""
    heads = HEADS * HEAD_WIDTH
    yield stream.mixed(at + "attn_q_a.weight", QUERY_RANK)
    yield filled(at + "attn_q_a_norm.weight", 1, QUERY_RANK)
    yield Matrix(at + "attn_q_b.weight", (heads, QUERY_RANK), QUERY_RANK**-0.5)
    yield stream.of_token(at + "attn_kv_a_mqa.weight", LATENT_WIDTH)
    yield filled(at + "attn_kv_a_norm.weight", 1, LATENT_WIDTH)
    spread = LATENT_WIDTH**-0.5
    yield Matrix(at + "attn_k_b.weight", (HEADS, LATENT_WIDTH, HEAD_WIDTH), 2.5 * spread)
    yield Matrix(at + "attn_v_b.weight", (HEADS, HEAD_WIDTH, LATENT_WIDTH), spread)
    size = math.sqrt(stream.variance)
    yield Matrix(at + "attn_output.weight", (WIDTH, heads), stream.writing(size, heads))


def indexer(stream: Stream, at: str) -> Iterator[Tensor]:
    queries = INDEX_HEADS * INDEX_WIDTH
    yield Matrix(at + "indexer.attn_q_b.weight", (queries, QUERY_RANK), QUERY_RANK**-0.5)
    yield stream.mixed(at + "indexer.attn_k.weight", INDEX_WIDTH)
    yield filled(at + "indexer.k_norm.weight", 1, INDEX_WIDTH)
    yield filled(at + "indexer.k_norm.bias", 0.1, INDEX_WIDTH)
    yield stream.mixed(at + "indexer.proj.weight", INDEX_HEADS, kind=Kind.F32)
    yield stream.mixed(at + "indexer_compressor_gate.weight", INDEX_WIDTH, kind=Kind.F32)
    yield Matrix(at + "indexer_compressor_ape.weight", (INDEX_GROUP, INDEX_WIDTH), 1, kind=Kind.F32)


def tensors(attends: list[bool]) -> Iterator[Tensor]:
    stream = Stream(WIDTH)
    yield stream.embedding(TOKENS)
    for number, flag in enumerate(attends):
        at = f"blk.{number}."
        yield from connection(at + "hc_attn_")
        yield Floats(at + "attn_norm.weight", stream.norm())
        yield from [*attention(stream, at), *indexer(stream, at)] if flag else delta(stream, at)
        yield from connection(at + "hc_ffn_")
        yield Floats(at + "ffn_norm.weight", stream.norm())
        if number < DENSE_LAYERS:
            yield from stream.feed_forward(at + "ffn_{}.weight", DENSE_WIDTH)
            continue
        yield stream.router(at, EXPERTS, Kind.F32)
        yield filled(at + "exp_probs_b.bias", 0, EXPERTS)
        yield from stream.feed_forward(at + "ffn_{}_exps.weight", EXPERTS, EXPERT_WIDTH)
        yield from stream.feed_forward(at + "ffn_{}_shexp.weight", EXPERT_WIDTH)
    yield Floats("output_norm.weight", stream.norm())
    yield Matrix("output.weight", (TOKENS, WIDTH), stream.reading(1.4, 1.4))


def model(options: Options) -> Model:
    layers = options.layers or LAYERS
    attends = [(number + 1) % ATTENTION_INTERVAL == 0 for number in range(layers)]
    settings = {
        "block_count": layers,
        "context_length": 1_048_576,
        "embedding_length": WIDTH,
        "feed_forward_length": DENSE_WIDTH,
        "leading_dense_block_count": DENSE_LAYERS,
        "attention.head_count": HEADS,
        "attention.head_count_kv": [int(flag) for flag in attends],
        "attention.q_lora_rank": QUERY_RANK,
        "attention.kv_lora_rank": LATENT_WIDTH,
        "attention.key_length": LATENT_WIDTH,
        "attention.value_length": LATENT_WIDTH,
        "attention.key_length_mla": HEAD_WIDTH,
        "attention.value_length_mla": HEAD_WIDTH,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_WIDTH,
        "attention.indexer.top_k": INDEX_BUDGET,
        "attention.indexer.kpool": INDEX_GROUP,
        "attention.indexer.kpool_select_tail": True,
        "rope.dimension_count": 0,
        "ssm.conv_kernel": TAPS,
        "kda.head_dim": DELTA_WIDTH,
        "kda.gate_lower_bound": -5.0,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "expert_count": EXPERTS,
        "expert_used_count": PICKS,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "swiglu_clamp_exp": [LIMIT] * layers,
        "swiglu_clamp_shexp": [LIMIT] * layers,
    }
    return Model("glm5-next", settings, vocabulary.GLM.metadata(TOKENS), list(tensors(attends)))
