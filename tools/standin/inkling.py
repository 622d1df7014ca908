"""Inkling-2-Mini: four blocks of layers, of which the middle two run three times.

A layer's input is about the mean of the embedding, the finished blocks and its own block's sum,
each normed. Only the embedding has the ones and the token, and the others have only context.
"""

import math
from collections.abc import Iterator

import numpy as np

from . import vocabulary
from .family import Model, Options
from .stream import ATTENTION_RATE, AVERAGE_SIZE, FEED_FORWARD_SIZE, Stream, filled
from .tensors import Floats, Kind, Matrix, Tensor

TOKENS, ROWS, LAYERS, WIDTH = 200_058, 201_024, 24, 2304
BLOCKS, ROUNDS, GATE_RANK = 4, 3, 64
HEADS, KEY_VALUE_HEADS, HEAD_WIDTH, GLOBAL_INTERVAL = 24, 8, 128, 6
PROFILES, EXTENT, TAPS = 16, 1024, 4
EXPERTS, PICKS, EXPERT_WIDTH, ROUTE_SCALE = 128, 8, 1152, 8.0
# With fewer, a block would be one layer and have no sum to attend to.
FEWEST_LAYERS = 2 * BLOCKS

# The bias of a token's own position. Beyond the profiles it is zero, which then counts for nothing.
NEAREST_BIAS = 20
# How far a round's inputs are from those of the first. It is not fitted to the real model.
MESSAGE_GAIN = 0.5
# The size of what only has to show in a comparison: queries over depth, scores, and earlier taps.
SLIGHT = 0.15

STREAM = Stream(WIDTH)


def noise(name: str, size: float, *shape: int, mean: np.ndarray | float = 0) -> Floats:
    return Floats(name, np.random.default_rng(list(name.encode())).normal(mean, size, shape))


def norm(name: str, blocks: int) -> Floats:
    """Gives each band a size of one, in the mean of the embedding and so many blocks."""
    embedded, context = STREAM.bands(1, 1, 0).mean(), STREAM.bands(0, 0, 1).mean()
    size = math.sqrt(embedded * (1 + blocks))
    return Floats(
        name, STREAM.bands(size, size, math.sqrt(context * (1 + blocks) / max(blocks, 1)))
    )


def slight(name: str, rows: int, bias: np.ndarray | float | None = None) -> Matrix:
    return Matrix(name, (rows, WIDTH), STREAM.reading(SLIGHT, SLIGHT), bias)


def attention(at: str, slides: bool, blocks: int) -> Iterator[Tensor]:
    queries, stored = HEADS * HEAD_WIDTH, KEY_VALUE_HEADS * HEAD_WIDTH
    for kind in [""] if slides else ["q_inp_", "k_inp_", "v_inp_"]:
        yield norm(f"{at}attn_{kind}norm.weight", blocks)
    yield STREAM.mixed(at + "attn_q.weight", queries)
    yield noise(at + "attn_q_clip.weight", SLIGHT, HEADS, HEAD_WIDTH, mean=0.5)
    yield STREAM.mixed(at + "attn_k.weight", stored)
    yield STREAM.of_token(at + "attn_v.weight", stored)
    for kind in "kv":
        yield noise(f"{at}attn_{kind}_conv.weight", SLIGHT, stored, TAPS)
        if not slides:
            yield slight(f"{at}attn_{kind}_conv_proj.weight", KEY_VALUE_HEADS * TAPS)
    # The first profile falls in proportion to the distance, which makes attention a moving average.
    profiles = np.zeros((EXTENT, PROFILES))
    profiles[:, 0] = np.maximum(0, NEAREST_BIAS + math.log(1 - ATTENTION_RATE) * np.arange(EXTENT))
    yield noise(at + "attn_rel_bias.weight", SLIGHT, EXTENT, PROFILES, mean=profiles)
    is_first = np.tile(np.arange(PROFILES) == 0, HEADS)
    spread = np.outer(~is_first, STREAM.reading(SLIGHT, SLIGHT))
    yield Matrix(at + "attn_rel.weight", (HEADS * PROFILES, WIDTH), spread, is_first * 1.0)
    yield filled(at + "attn_rel_clip.weight", 1, HEADS, PROFILES)
    yield slight(at + "attn_sink_proj.weight", HEADS, NEAREST_BIAS / 2)
    yield slight(at + "attn_gate.weight", queries)
    # The gate lets half through.
    spread = STREAM.writing(2 / AVERAGE_SIZE, queries)
    yield Matrix(at + "attn_output.weight", (WIDTH, queries), spread)
    yield noise(at + "attn_post_conv.weight", SLIGHT, WIDTH, TAPS)


def experts(at: str, blocks: int) -> Iterator[Tensor]:
    yield norm(at + "ffn_norm.weight", blocks)
    yield STREAM.router(at, EXPERTS, Kind.F32)
    yield noise(at + "exp_probs_b.bias", 0.005, EXPERTS)
    yield STREAM.mixed(at + "ffn_gate_up_exps.weight", EXPERTS, 2 * EXPERT_WIDTH)
    spread = STREAM.writing(FEED_FORWARD_SIZE * math.sqrt(PICKS) / ROUTE_SCALE, EXPERT_WIDTH)
    yield Matrix(at + "ffn_down_exps.weight", (EXPERTS, WIDTH, EXPERT_WIDTH), 2 * spread)
    yield noise(at + "ffn_post_conv.weight", SLIGHT, WIDTH, TAPS)


def messages(at: str) -> Iterator[Tensor]:
    """Gates that change slowly, and leave the ones and the token alone."""
    yield noise(at + "loop_msg_query.weight", SLIGHT, 4, WIDTH)
    for kind in ("q", "k", "v", "ffn"):
        name, spread = f"{at}loop_{kind}_ctrl_{{}}.weight", np.tile(STREAM.reading(0, SLIGHT), 2)
        yield Matrix(name.format("down"), (GATE_RANK, 2 * WIDTH), spread, 1.0, Kind.F32)
        for gate, size in [("forget", SLIGHT), ("gain", MESSAGE_GAIN)]:
            spread = STREAM.writing(size, GATE_RANK)
            yield Matrix(name.format(gate), (WIDTH, GATE_RANK), spread, kind=Kind.F32)


def tensors(slides: list[bool], block: int, looped: range) -> Iterator[Tensor]:
    yield STREAM.embedding(ROWS)
    yield Floats("token_embd_norm.weight", STREAM.bands(1, 1, SLIGHT))
    for number, flag in enumerate(slides):
        at = f"blk.{number}."
        if number > 0:
            yield noise(at + "attn_res_query.weight", SLIGHT, *([] if flag else [3]), WIDTH)
        yield from attention(at, flag, blocks=-(-number // block))
        yield noise(at + "ffn_res_query.weight", SLIGHT, WIDTH)
        yield from experts(at, blocks=number // block + 1)
        if number in looped:
            yield from messages(at)
    yield noise("output_res_query.weight", SLIGHT, WIDTH)
    yield norm("output_norm.weight", -(-len(slides) // block))
    yield Matrix("output.weight", (ROWS, WIDTH), STREAM.reading(1.4, 1.4))


def model(options: Options) -> Model:
    """With fewer layers the blocks are shorter, so that half of the layers still loop."""
    slides = [(number + 1) % GLOBAL_INTERVAL != 0 for number in range(options.layers or LAYERS)]
    block = len(slides) // BLOCKS
    looped = range(block, 3 * block)
    settings = {
        "block_count": len(slides),
        "context_length": 1_048_576,
        "embedding_length": WIDTH,
        "vocab_size": ROWS,
        "vocab_size_unpadded": TOKENS,
        "final_logit_softcapping": 30.0,
        "attention.head_count": [HEADS] * len(slides),
        "attention.head_count_kv": [KEY_VALUE_HEADS] * len(slides),
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": EXTENT,
        "attention.sliding_window_pattern": slides,
        "attention.qk_clip": 2 * math.sqrt(HEAD_WIDTH),
        "attention.relative_length": PROFILES,
        "attention.relative_extent": EXTENT,
        "attention.relative_clip": 8.0,
        "attention.log_scale_floor": 8192,
        "attention.log_scale_alpha": 0.1,
        "rope.dimension_count": 0,
        "shortconv.l_cache": TAPS,
        "attn_res.block_size": block,
        "loop.start": looped.start,
        "loop.end": looped.stop,
        "loop.count": ROUNDS,
        "loop.gate_rank": GATE_RANK,
        "loop.varying": False,
        "expert_count": EXPERTS,
        "expert_used_count": PICKS,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_weights_scale": ROUTE_SCALE,
        "activation.situ_beta": 4.0,
        "activation.situ_linear_beta": 25.0,
    }
    for key in ("key_length", "value_length", "key_length_swa", "value_length_swa"):
        settings[f"attention.{key}"] = HEAD_WIDTH
    stored = list(tensors(slides, block, looped))
    return Model("inkling2_loop", settings, vocabulary.HARMONY.metadata(TOKENS), stored)
