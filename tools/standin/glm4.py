"""GLM-4.7-Flash: latent attention, and a dense MLP in the first layer."""

from collections.abc import Iterator

import numpy as np

from . import vocabulary
from .family import Model, Options
from .stream import AVERAGE_SIZE, Stream, recency
from .tensors import BIAS_COLUMNS, RUN, Floats, Kind, Matrix, Tensor

TOKENS, LAYERS, WIDTH, DENSE_WIDTH = 154_880, 47, 2048, 10_240
EXPERTS, PICKS, EXPERT_WIDTH = 64, 4, 1536
HEADS, QUERY_RANK, LATENT, PLAIN, ROTATED, VALUE_WIDTH = 20, 768, 512, 192, 64, 256
ROPE_BASE = 1e6


def attention(stream: Stream, at: str) -> Iterator[Tensor]:
    """The rotated floats make it a moving average, and the others add a little to each score."""
    halves = recency(ROTATED, ROTATED, ROPE_BASE, (PLAIN + ROTATED) ** -0.5)
    rotated = halves.reshape(2, -1).T.ravel()
    # Like the stream, the low-rank query starts with ones.
    is_one = np.arange(QUERY_RANK) < BIAS_COLUMNS
    spread = np.outer(~is_one, stream.reading(0.7, 0.7))
    yield Matrix(at + "attn_q_a.weight", (QUERY_RANK, WIDTH), spread, is_one * 1.0)
    yield Floats(at + "attn_q_a_norm.weight", np.ones(QUERY_RANK))
    is_plain = np.tile(np.arange(PLAIN + ROTATED) < PLAIN, HEADS)
    spread = np.outer(is_plain, ~is_one[::RUN]) * 0.5 * (QUERY_RANK - BIAS_COLUMNS) ** -0.5
    bias = np.tile(np.pad(rotated, (PLAIN, 0)), HEADS)
    yield Matrix(at + "attn_q_b.weight", (len(bias), QUERY_RANK), spread, bias)
    spread = np.outer(np.arange(LATENT + ROTATED) < LATENT, stream.reading(token=1))
    bias = np.pad(rotated, (LATENT, 0))
    yield Matrix(at + "attn_kv_a_mqa.weight", (len(bias), WIDTH), spread, bias)
    yield Floats(at + "attn_kv_a_norm.weight", np.ones(LATENT))
    yield Matrix(at + "attn_k_b.weight", (HEADS, LATENT, PLAIN), LATENT**-0.5)
    yield Matrix(at + "attn_v_b.weight", (HEADS, VALUE_WIDTH, LATENT), LATENT**-0.5)
    spread = stream.writing(stream.grow() / AVERAGE_SIZE, HEADS * VALUE_WIDTH)
    yield Matrix(at + "attn_output.weight", (WIDTH, HEADS * VALUE_WIDTH), spread)


def tensors(layers: int) -> Iterator[Tensor]:
    stream = Stream(WIDTH)
    yield stream.embedding(TOKENS)
    for number in range(layers):
        at = f"blk.{number}."
        yield Floats(at + "attn_norm.weight", stream.norm())
        yield from attention(stream, at)
        yield Floats(at + "ffn_norm.weight", stream.norm())
        if number == 0:
            yield from stream.feed_forward(at + "ffn_{}.weight", DENSE_WIDTH)
            continue
        yield stream.router(at, EXPERTS, Kind.F32)
        yield Floats(
            at + "exp_probs_b.bias", np.random.default_rng(number).normal(0, 0.02, EXPERTS)
        )
        yield from stream.feed_forward(at + "ffn_{}_exps.weight", EXPERTS, EXPERT_WIDTH)
        yield from stream.feed_forward(at + "ffn_{}_shexp.weight", EXPERT_WIDTH)
    yield Floats("output_norm.weight", stream.norm())
    yield Matrix("output.weight", (TOKENS, WIDTH), stream.reading(1.4, 1.4))


def model(options: Options) -> Model:
    layers = options.layers or LAYERS
    settings = {
        "block_count": layers,
        "context_length": 202_752,
        "embedding_length": WIDTH,
        "feed_forward_length": DENSE_WIDTH,
        "leading_dense_block_count": 1,
        "vocab_size": TOKENS,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": QUERY_RANK,
        "attention.kv_lora_rank": LATENT,
        "attention.key_length": LATENT + ROTATED,
        "attention.value_length": LATENT,
        "attention.key_length_mla": PLAIN + ROTATED,
        "attention.value_length_mla": VALUE_WIDTH,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": ROTATED,
        "rope.freq_base": ROPE_BASE,
        "expert_count": EXPERTS,
        "expert_used_count": PICKS,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": 2,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.8,
        "expert_weights_norm": True,
    }
    return Model("deepseek2", settings, vocabulary.GLM.metadata(TOKENS), list(tensors(layers)))
