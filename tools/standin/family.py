"""What a family's module is given, and what it returns."""

from dataclasses import dataclass
from typing import Any

from .tensors import Tensor


@dataclass(frozen=True)
class Options:
    # `None` for as many as the real model has.
    layers: int | None
    draft_head: bool
    ngram_rows: int
    smallest: bool = False


@dataclass(frozen=True)
class Model:
    architecture: str
    # Their keys lack the architecture's prefix.
    settings: dict[str, Any]
    tokenizer: dict[str, Any]
    tensors: list[Tensor]
