// MLX's `scale * q + bias`, with the quants in order from the lowest bits of each byte up.
#pragma once
#include "decoder.cuh"

struct Affine : Decoder {
    static constexpr int ALIGNMENT = 16, PLANES = 3;
    static constexpr bool HAS_OFFSET = true;
};

struct AFFINE4 : Affine {
    static constexpr int BYTES = 128, STRIDE = 208;

    static DEVICE Piece decode(const u8* bytes, int run) {
        u32 word = ((const u32*)bytes)[4 * run + quarter()];
        u32 even = nibbles(word, 0), odd = nibbles(word, 4);
        float2 factors = ((const float2*)(bytes + BYTES))[run];
        return {__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362), factors.x, factors.y};
    }
};

struct AFFINE8 : Affine {
    static constexpr int BYTES = 256, STRIDE = 320;

    // The bytes are unsigned, so 128 moves from them to the offset.
    static DEVICE Piece decode(const u8* bytes, int run) {
        uint2 words = ((const uint2*)bytes)[4 * run + quarter()];
        float2 factors = ((const float2*)(bytes + BYTES))[run];
        return {words.x ^ 0x80808080, words.y ^ 0x80808080, factors.x, fmaf(128.0f, factors.x, factors.y)};
    }
};
