// GGUF's blocks of 32 or 64 weights, each opened by an `f16` scale.
#pragma once
#include "decoder.cuh"

struct Q8_0 : Decoder {
    static constexpr int BYTES = 272, STRIDE = 288;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8 *block = bytes + 34 * run, *quants = block + 2 + 8 * quarter();
        return {word_at(quants), word_at(quants + 4), half_at(block)};
    }
};

struct Q2_0 : Decoder {
    static constexpr int BYTES = 72, STRIDE = 112;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8* block = bytes + run / 2 * 18;
        uint2 quants = two_bits(((const u16*)block)[1 + run % 2 * 4 + quarter()], 0x020100ff);
        return {quants.x, quants.y, half_at(block)};
    }
};

struct Q4_0 : Decoder {
    static constexpr int BYTES = 144, STRIDE = 176;
    static constexpr bool SPLIT = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8* block = bytes + 18 * run;
        u32 word = word_at(block + 2 + 4 * quarter());
        return {minus(nibbles(word, 0), 8), minus(nibbles(word, 4), 8), half_at(block)};
    }
};

struct Q4_1 : Decoder {
    static constexpr int BYTES = 160, STRIDE = 176, ALIGNMENT = 4;
    static constexpr bool SPLIT = true, HAS_OFFSET = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u32* block = (const u32*)bytes + 5 * run;
        u32 factors = block[0], word = block[1 + quarter()];
        return {nibbles(word, 0), nibbles(word, 4), from_half(factors), from_half(factors >> 16)};
    }
};

// Four bytes with each quant's fifth bit, then the nibbles. The product moves four bits to a byte each.
DEVICE u32 five_bits(const u8* bytes, int half) {
    u32 fifths = ((const u16*)bytes)[half] >> 4 * quarter() & 15;
    return nibbles(word_at(bytes + 4 + 4 * quarter()), 4 * half) | (fifths * 0x02040810 & 0x10101010);
}

struct Q5_0 : Decoder {
    static constexpr int BYTES = 176, STRIDE = 208;
    static constexpr bool SPLIT = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8* block = bytes + 22 * run;
        return {minus(five_bits(block + 2, 0), 16), minus(five_bits(block + 2, 1), 16), half_at(block)};
    }
};

struct Q5_1 : Decoder {
    static constexpr int BYTES = 192, STRIDE = 208;
    static constexpr bool SPLIT = true, HAS_OFFSET = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8* block = bytes + 24 * run;
        return {five_bits(block + 4, 0), five_bits(block + 4, 1), half_at(block), half_at(block + 2)};
    }
};
