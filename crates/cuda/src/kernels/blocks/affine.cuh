// MLX's `scale * q + bias`, with the quants in order from the lowest bits of each byte up.
#pragma once
#include "decoder.cuh"

template <int BITS>
struct Affine : Decoder {
    static constexpr int BYTES = 32 * BITS, ALIGNMENT = 4 * (BITS & -BITS) < 16 ? 4 * (BITS & -BITS) : 16, PLANES = 3;
    static constexpr bool HAS_OFFSET = true;

    // A byte for each of the first four quants.
    static DEVICE u32 spread(u32 quants) {
        constexpr u32 TWO = (1 << 2 * BITS) - 1, ONE = ((1 << BITS) - 1) * 0x10001;
        u32 pairs = (quants & TWO) | (quants << (16 - 2 * BITS) & TWO << 16);
        return (pairs & ONE) | (pairs << (8 - BITS) & ONE << 8);
    }

    // For the widths whose eight quants may lie across two words.
    static DEVICE Piece decode(const u8* bytes, int run, float2 factors) {
        const u32* words = (const u32*)bytes + BITS * run + BITS * quarter() / 4;
        u64 quants = (words[0] | (u64)words[1] << 32) >> BITS * quarter() % 4 * 8;
        return {spread(quants), spread(quants >> 4 * BITS), factors.x, factors.y};
    }
};

struct AFFINE2 : Affine<2> {
    static constexpr int STRIDE = 144;

    static DEVICE Piece decode(const u8* bytes, int run, float2 factors) {
        uint2 quants = two_bits(((const u16*)bytes)[4 * run + quarter()], 0x03020100);
        return {quants.x, quants.y, factors.x, factors.y};
    }
};

struct AFFINE3 : Affine<3> {
    static constexpr int STRIDE = 176;
};

struct AFFINE4 : Affine<4> {
    static constexpr int STRIDE = 208;

    static DEVICE Piece decode(const u8* bytes, int run, float2 factors) {
        u32 word = ((const u32*)bytes)[4 * run + quarter()];
        u32 even = nibbles(word, 0), odd = nibbles(word, 4);
        return {__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362), factors.x, factors.y};
    }
};

struct AFFINE5 : Affine<5> {
    static constexpr int STRIDE = 240;
};

struct AFFINE6 : Affine<6> {
    static constexpr int STRIDE = 272;
};

struct AFFINE8 : Affine<8> {
    static constexpr int STRIDE = 320;

    // The bytes are unsigned, so 128 moves from them to the offset.
    static DEVICE Piece decode(const u8* bytes, int run, float2 factors) {
        uint2 words = ((const uint2*)bytes)[4 * run + quarter()];
        return {words.x ^ 0x80808080, words.y ^ 0x80808080, factors.x, fmaf(128.0f, factors.x, factors.y)};
    }
};
