"""Random tensors, made directly as stored bytes, and the file that holds them."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

# Spreads are given for each run of this many columns, the smallest block of any format.
RUN = 32
# The columns that hold a matrix's bias: a whole block in every format.
BIAS_COLUMNS = 256
CHUNK_WEIGHTS = 1 << 23
ALIGNMENT = 32


@dataclass(frozen=True)
class Quants:
    """What a block's quants come to, under a scale of one."""

    header_bytes: int
    random_spread: float
    # A grid cannot make its weights all alike, so it is only for experts.
    all_bits_set: float = math.nan


GRIDS = {
    Kind.IQ1_S: Quants(2, 7.2),
    Kind.IQ2_XXS: Quants(2, 53.4),
    Kind.IQ2_XS: Quants(2, 55.7),
    Kind.IQ2_S: Quants(2, 56.4),
    Kind.IQ3_XXS: Quants(2, 143),
    Kind.IQ3_S: Quants(2, 140),
}
QUANTS = GRIDS | {
    Kind.Q4_0: Quants(2, 4.64, 7),
    Kind.Q4_K: Quants(16, 4.61, 7.5),
    Kind.Q5_K: Quants(16, 9.23, 15.5),
    Kind.Q6_K: Quants(0, 18.5, 31),
    Kind.Q8_0: Quants(2, 73.9, -1),
    Kind.IQ4_NL: Quants(2, 67.5, 113),
    Kind.MXFP4: Quants(1, 5.85, -12),
}


@dataclass
class Floats:
    """A small tensor with given values."""

    name: str
    values: np.ndarray
    kind: Kind = Kind.F32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def chunks(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        yield self.values.astype("<i4" if self.kind == Kind.I32 else "<f4")


@dataclass
class Matrix:
    """Random weights, or a stack of such matrices.

    `spread` is their standard deviation, by row and by run of columns. With a `bias`, a row's first
    columns are all alike, and add up to its bias.
    """

    name: str
    shape: tuple[int, ...]
    spread: np.ndarray | float
    bias: np.ndarray | float | None = None
    kind: Kind = Kind.Q4_K

    def __post_init__(self) -> None:
        # Both take 4.5 bits a weight, as MLX 4-bit does.
        if self.kind == Kind.Q4_K and self.shape[-1] % 256:
            self.kind = Kind.Q4_0

    def chunks(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        *stack, rows, columns = self.shape
        spread = np.broadcast_to(np.float32(self.spread), (rows, columns // RUN))
        bias = None if self.bias is None else np.broadcast_to(self.bias, rows) / BIAS_COLUMNS
        make = blocks if self.kind in QUANTS else floats
        step = CHUNK_WEIGHTS // columns
        for _ in range(math.prod(stack)):
            for first in range(0, rows, step):
                some = slice(first, first + step)
                yield make(random, self.kind, spread[some], None if bias is None else bias[some])


Tensor = Floats | Matrix


def floats(
    random: np.random.Generator, kind: Kind, spread: np.ndarray, level: np.ndarray | None
) -> np.ndarray:
    spread = spread.repeat(RUN, axis=1)
    values = random.standard_normal(spread.shape, np.float32) * spread
    if level is not None:
        values[:, :BIAS_COLUMNS] = level[:, None]
    return gguf.quantize(values, kind)


def blocks(
    random: np.random.Generator, kind: Kind, spread: np.ndarray, level: np.ndarray | None
) -> np.ndarray:
    """Random quants under the scales that give `spread`, after blocks of one `level` a row."""
    quants, (weights, size) = QUANTS[kind], gguf.GGML_QUANT_SIZES[kind]
    runs = spread.reshape(len(spread), -1, weights // RUN)
    scales = runs.max(axis=-1) / np.float32(quants.random_spread)
    count = scales.size * size
    stored = random.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
    stored = stored.reshape(*scales.shape, size)
    if kind == Kind.MXFP4:
        # There is no zero, and subnormal products are slow on some processors.
        stored[..., 0] = np.rint(128 + np.log2(np.maximum(scales, 1e-12)))
        return stored
    # Random signs, because most formats' quants do not average zero.
    scales = np.copysign(scales, stored[..., 0].view(np.int8))
    if level is not None:
        scales[:, : BIAS_COLUMNS // weights] = level[:, None] / quants.all_bits_set
        stored[:, : BIAS_COLUMNS // weights, quants.header_bytes :] = 0xFF
    halves = stored.view("<f2")
    if kind == Kind.Q6_K:
        # Its sixteen multipliers and its scale follow the quants.
        stored[..., -18:-2], halves[..., -1] = 1, scales
        return stored
    halves[..., 0] = scales
    if kind in (Kind.Q4_K, Kind.Q5_K):
        # The minimum is half of the quants' range.
        halves[..., 1] = quants.all_bits_set * scales
        # Each run has a multiplier and a minimum: one, or zero where only the others have a spread.
        low, high = np.split((runs > 0) | ~runs.any(axis=-1, keepdims=True), 2, axis=-1)
        stored[..., 4:16] = np.concatenate([low, low, high * np.uint8(0x11)], axis=-1)
    return stored


def stored_bytes(tensor: Tensor) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[tensor.kind]
    return math.prod(tensor.shape) // weights * size


def write(
    path: Path, architecture: str, metadata: dict[str, Any], tensors: list[Tensor], holes: set[str]
) -> None:
    """The tensors named in `holes` take no room on the disk, and read as zeros."""
    needed = sum(stored_bytes(tensor) for tensor in tensors if tensor.name not in holes)
    free = shutil.disk_usage(path.parent).free
    if needed > free:
        sizes = f"{needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free"
        raise SystemExit(f"{path} needs {sizes}. Use --layers, --hollow or --ngram-rows.")
    path.touch(exist_ok=False)
    header = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        header.add_key_value(key, *typed(value))
    for tensor in tensors:
        size = stored_bytes(tensor)
        header.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), size, tensor.kind)
    header.write_header_to_file()
    header.write_kv_data_to_file()
    header.write_ti_data_to_file()
    header.close()
    end = path.stat().st_size
    with path.open("r+b") as file:
        for tensor in tensors:
            start = file.seek(end + -end % ALIGNMENT)
            end = start + stored_bytes(tensor)
            if tensor.name not in holes:
                # By name, so that a tensor is the same in a file with fewer layers.
                random = np.random.Generator(np.random.SFC64(list(tensor.name.encode())))
                file.writelines(chunk.data for chunk in tensor.chunks(random))
                assert file.tell() == end, tensor.name
        file.truncate(end + -end % ALIGNMENT)


def typed(value: Any) -> tuple[Any, ...]:
    """A metadata value, and the types that llama.cpp expects it to have."""
    types = gguf.GGUFValueType
    if isinstance(value, np.ndarray):
        return value.tolist(), types.ARRAY, types.UINT64
    if isinstance(value, np.int32):
        return int(value), types.INT32
    if isinstance(value, list):
        return value, types.ARRAY, types.get_type(value[0])
    return value, types.UINT32 if type(value) is int else types.get_type(value)
