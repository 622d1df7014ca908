"""Experts whose size differs between layers, as in popular GGUFs."""

from .tensors import Kind, Tensor

# Unsloth's UD-Q4_K_XL of Flash-Next gives this one layer more bits in all of its matrices.
LARGEST_LAYER = 2


def has_more_bits(layer: int, layers: int) -> bool:
    """Where llama.cpp's Q4_K_M widens the down matrices: at both ends, and in every third layer."""
    edge = layers // 8
    return not edge <= layer < 7 * layers // 8 or (layer - edge) % 3 == 2


def mixed_kind(experts: Tensor, layers: int) -> Kind:
    _, number, matrix, _ = experts.name.split(".")
    is_down = matrix == "ffn_down_exps"
    if int(number) == LARGEST_LAYER:
        return Kind.Q8_0 if is_down else Kind.Q5_K
    if is_down and has_more_bits(int(number), layers):
        return Kind.Q8_0 if experts.shape[-1] % 256 else Kind.Q6_K
    return experts.kind
