"""A residual stream under which random routers behave like trained ones.

With plain random weights, a router picks either uniformly or always the same experts. Real ones
favour some experts, and stay with others for a few tokens. So the stream has three bands:

    ones      always one, which gives every matrix a bias
    token     the embedding, which nothing writes to
    context   moving averages of the token band, to which each layer's token mixer adds

A router reads mostly the context, which drifts from token to token and from layer to layer.
"""

import math
from collections.abc import Iterator

import numpy as np

from .tensors import BIAS_COLUMNS, RUN, Floats, Kind, Matrix, Tensor

TOKEN_COLUMNS = 256
CONTEXT_START = BIAS_COLUMNS + TOKEN_COLUMNS

# These set the cache statistics, and are fitted to those published for Qwen3.6-35B-A3B.
# The shares of a router's variance that each band gives:
POPULARITY_SHARE, TOKEN_SHARE, CONTEXT_SHARE = 0.24, 0.10, 0.66
# How much of a moving average each token replaces:
SLOWEST_RATE, FASTEST_RATE, ATTENTION_RATE = 0.08, 0.40, 0.20
# The factor by which a layer raises the context's variance:
GROWTH = 1.08

# The context's variance in the embedding, where a tied head needs some.
EMBEDDED_VARIANCE = 0.05
# What a feed-forward block adds to the context, relative to its size.
FEED_FORWARD_SIZE = 0.1
# In radians a position. Slower rotations would only make the scores large.
SLOWEST_ROTATION = 0.005


class Stream:
    """Follows the size of the context through the layers, and scales weights to suit it."""

    def __init__(self, width: int, variance: float = EMBEDDED_VARIANCE) -> None:
        self.width = width
        self.variance = variance

    def bands(self, ones: float, token: float, context: float) -> np.ndarray:
        widths = [BIAS_COLUMNS, TOKEN_COLUMNS, self.width - CONTEXT_START]
        return np.repeat([ones, token, context], widths).astype(np.float32)

    def norm(self) -> np.ndarray:
        """The weights of an RMS norm that gives each band a size of one."""
        size = math.sqrt(self.bands(1, 1, self.variance).mean())
        return self.bands(size, size, size / math.sqrt(self.variance))

    def grow(self) -> float:
        """The size of what the next token mixer is to add to the context."""
        before, self.variance = self.variance, max(1, self.variance * GROWTH)
        return math.sqrt(self.variance - before)

    def feed_forward_size(self) -> float:
        return FEED_FORWARD_SIZE * math.sqrt(self.variance)

    def reading(self, token: float = 0, context: float = 0) -> np.ndarray:
        """The spreads of a row that takes outputs of these sizes from the normed stream."""
        per_column = token / TOKEN_COLUMNS**0.5, context / (self.width - CONTEXT_START) ** 0.5
        return self.bands(0, *per_column)[::RUN]

    def writing(self, size: float, inputs: int) -> np.ndarray:
        """The spreads of rows that add `size` to the context, given inputs of size one."""
        return self.bands(0, 0, size / math.sqrt(inputs))[:, None]

    def embedding(self, tokens: int, scale: float = 1) -> Matrix:
        """For a model that multiplies its rows by `scale`."""
        spread = self.bands(0, 1, math.sqrt(EMBEDDED_VARIANCE))[::RUN] / scale
        return Matrix("token_embd.weight", (tokens, self.width), spread, BIAS_COLUMNS / scale)

    def constant(self, name: str, values: np.ndarray, kind: Kind = Kind.Q4_K) -> Matrix:
        """A projection that gives `values` for every token."""
        return Matrix(name, (len(values), self.width), 0, values, kind)

    def of_token(self, name: str, rows: int) -> Matrix:
        return Matrix(name, (rows, self.width), self.reading(token=1))

    def mixed(self, name: str, *rows: int, kind: Kind = Kind.Q4_K) -> Matrix:
        return Matrix(name, (*rows, self.width), self.reading(0.7, 0.7), kind=kind)

    def router(self, at: str, experts: int, kind: Kind) -> Matrix:
        spread = self.reading(math.sqrt(TOKEN_SHARE), math.sqrt(CONTEXT_SHARE))
        random = np.random.default_rng(list(at.encode()))
        popularity = random.normal(0, math.sqrt(POPULARITY_SHARE), experts)
        return Matrix(at + "ffn_gate_inp.weight", (experts, self.width), spread, popularity, kind)

    def feed_forward(self, names: str, *rows: int, kind: Kind = Kind.Q4_K) -> Iterator[Tensor]:
        """Gate, up and down matrices, or stacks of them. `names` has a place for those words."""
        *stack, hidden = rows
        yield self.mixed(names.format("gate"), *rows, kind=kind)
        yield self.mixed(names.format("up"), *rows, kind=kind)
        spread = self.writing(self.feed_forward_size(), hidden)
        yield Matrix(names.format("down"), (*stack, self.width, hidden), spread, kind=kind)


def filled(name: str, value: float, *shape: int) -> Floats:
    return Floats(name, np.full(shape, value))


def recency(head_width: int, rotated: int, base: float, scale: float) -> np.ndarray:
    """A vector that, as both query and key, makes attention a moving average.

    Its first `rotated` elements turn in halves, and scores are multiplied by `scale`. Each pair
    adds the cosine of its angle over the distance. Weighing those by the inverse of the frequency
    makes the score fall in proportion to the distance.
    """
    step = 2 * math.log(base) / rotated
    frequencies = np.exp(-step * np.arange(rotated // 2))
    slope = -math.log(1 - ATTENTION_RATE)
    strengths = 2 / math.pi * slope * step / frequencies * (frequencies > SLOWEST_ROTATION)
    return np.pad(np.sqrt(strengths / scale), (0, head_width - rotated // 2))


# The size of that average, for values of size one.
AVERAGE_SIZE = math.sqrt(ATTENTION_RATE / (2 - ATTENTION_RATE))
