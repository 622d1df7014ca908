"""Gemma 4 26B-A4B: five sliding layers to each global one, and a dense block beside the experts."""

import math
from collections.abc import Iterator

import numpy as np

from . import vocabulary
from .family import Model, Options
from .stream import Stream, filled, recency
from .tensors import RUN, Floats, Kind, Matrix, Tensor

TOKENS, LAYERS, WIDTH, DENSE_WIDTH = 262_144, 30, 2816, 2112
EXPERTS, PICKS, EXPERT_WIDTH = 128, 8, 704
HEADS, GLOBAL_INTERVAL = 16, 6
# Key and value heads, the width of a head, and the rotation's base.
SLIDING, GLOBAL = (8, 256, 1e4), (2, 512, 1e6)
GLOBAL_ANGLES = 64


def attention(stream: Stream, at: str, slides: bool) -> Iterator[Tensor]:
    key_heads, head_width, base = SLIDING if slides else GLOBAL
    queries, keys = HEADS * head_width, key_heads * head_width
    weights = recency(head_width, head_width, base, scale=1)
    yield Floats(at + "attn_norm.weight", stream.norm())
    yield stream.constant(at + "attn_q.weight", np.ones(queries))
    if slides:
        yield stream.constant(at + "attn_k.weight", np.ones(keys))
        yield stream.of_token(at + "attn_v.weight", keys)
        read = np.ones(queries)
    else:
        # The keys are the values too. Those that turn are constant, and are not read.
        turns = np.arange(head_width) < GLOBAL_ANGLES
        spread = np.outer(np.tile(~turns, key_heads), stream.reading(token=1))
        yield Matrix(at + "attn_k.weight", (keys, WIDTH), spread, np.tile(turns, key_heads) * 1.0)
        weights, read = weights * turns, np.tile(np.arange(head_width) >= head_width // 2, HEADS)
    yield Floats(at + "attn_q_norm.weight", weights)
    yield Floats(at + "attn_k_norm.weight", weights)
    yield Matrix(at + "attn_output.weight", (WIDTH, queries), read[::RUN] * queries**-0.5)
    yield Floats(at + "post_attention_norm.weight", stream.bands(0, 0, stream.grow()))


def feed_forward(stream: Stream, at: str) -> Iterator[Tensor]:
    yield Floats(at + "ffn_norm.weight", stream.norm())
    yield from stream.feed_forward(at + "ffn_{}.weight", DENSE_WIDTH)
    yield filled(at + "post_ffw_norm_1.weight", 1, WIDTH)
    yield Floats(at + "ffn_gate_inp.scale", stream.norm() * math.sqrt(WIDTH))
    yield stream.router(at, EXPERTS, Kind.Q8_0)
    yield Floats(at + "pre_ffw_norm_2.weight", stream.norm())
    yield stream.mixed(at + "ffn_gate_up_exps.weight", EXPERTS, 2 * EXPERT_WIDTH)
    yield Matrix(at + "ffn_down_exps.weight", (EXPERTS, WIDTH, EXPERT_WIDTH), EXPERT_WIDTH**-0.5)
    yield filled(at + "ffn_down_exps.scale", 1, EXPERTS)
    yield filled(at + "post_ffw_norm_2.weight", 1, WIDTH)
    yield Floats(at + "post_ffw_norm.weight", stream.bands(0, 0, stream.feed_forward_size() / 2))
    yield filled(at + "layer_output_scale.weight", 1, 1)


def tensors(slides: list[bool]) -> Iterator[Tensor]:
    stream = Stream(WIDTH)
    yield stream.embedding(TOKENS, scale=math.sqrt(WIDTH))
    for number, flag in enumerate(slides):
        yield from attention(stream, f"blk.{number}.", flag)
        yield from feed_forward(stream, f"blk.{number}.")
    # The head is the embedding, whose token band would make every token predict itself.
    yield Floats("output_norm.weight", stream.norm() * stream.bands(0, 0, 4))
    if not all(slides):
        # Divisors of the frequencies.
        turns = np.arange(GLOBAL[1] // 2) < GLOBAL_ANGLES
        yield Floats("rope_freqs.weight", np.where(turns, 1, 1e30))


def model(options: Options) -> Model:
    slides = [(number + 1) % GLOBAL_INTERVAL != 0 for number in range(options.layers or LAYERS)]
    settings = {
        "block_count": len(slides),
        "context_length": 262_144,
        "embedding_length": WIDTH,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": DENSE_WIDTH,
        "final_logit_softcapping": 30.0,
        "attention.head_count": HEADS,
        "attention.head_count_kv": [(SLIDING if flag else GLOBAL)[0] for flag in slides],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": 0,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
        "expert_count": EXPERTS,
        "expert_used_count": PICKS,
        "expert_feed_forward_length": EXPERT_WIDTH,
    }
    for suffix, (_, head_width, base) in [("", GLOBAL), ("_swa", SLIDING)]:
        settings[f"attention.key_length{suffix}"] = head_width
        settings[f"attention.value_length{suffix}"] = head_width
        settings[f"rope.dimension_count{suffix}"] = head_width
        settings[f"rope.freq_base{suffix}"] = base
    return Model("gemma4", settings, vocabulary.GEMMA.metadata(TOKENS), list(tensors(slides)))
