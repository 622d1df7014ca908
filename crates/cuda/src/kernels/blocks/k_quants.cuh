// GGUF's blocks of 256 weights. `spillway_formats::dequantize` describes them.
#pragma once
#include "decoder.cuh"

// The scale of each 16 weights is small enough to go into their bytes.
struct Q2_K : Decoder {
    static constexpr int BYTES = 84, STRIDE = 112, ALIGNMENT = 4;
    static constexpr bool HAS_MINIMUMS = true, WHOLE = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u32* pairs = (const u32*)bytes + 4 + run / 4 * 8 + 2 * quarter();
        u32 both = bytes[2 * run + quarter() / 2], factors = ((const u32*)bytes)[20];
        auto quants = [&](int i) { return (pairs[i] >> run % 4 * 2 & 0x03030303) * (both & 15); };
        return {quants(0), quants(1), from_half(factors), 0, -from_half(factors >> 16), (both >> 4) * 0x01010101};
    }
};

struct Q3_K : Decoder {
    static constexpr int BYTES = 110, STRIDE = 144;
    static constexpr bool SPLIT = true, TWO_SCALES = true, WHOLE = true;

    static DEVICE u32 quants(const u8* bytes, int run, int first) {
        u32 pairs = word_at(bytes + 32 + run / 4 * 32 + first) >> run % 4 * 2 & 0x03030303;
        return minus(pairs | (word_at(bytes + first) >> run & 0x01010101) << 2, 4);
    }

    static DEVICE Piece decode(const u8* bytes, int run) {
        u32 low = ((const u16*)bytes)[48 + run % 4] >> run / 4 * 4 & 0x0f0f;
        u32 scales = low | (((const u16*)bytes)[52 + run % 2] >> run / 2 * 2 & 0x0303) << 4;
        float factor = half_at(bytes + 108);
        return {quants(bytes, run, 4 * quarter()), quants(bytes, run, 16 + 4 * quarter()),
                factor * (float)((int)(scales & 255) - 32), 0, factor * (float)((int)(scales >> 8) - 32)};
    }
};

// The header and the nibbles that Q4_K and Q5_K share.
DEVICE Piece four_bits_k(const u8* header_bytes, const u8* nibble_bytes, int run) {
    uint4 header = *(const uint4*)header_bytes;
    uint2 words = ((const uint2*)nibble_bytes)[run / 2 * 4 + quarter()];
    u32 scales = run < 4 ? header.y : nibbles(header.w, 0) | (header.y >> 2 & 0x30303030);
    u32 minimums = run < 4 ? header.z : nibbles(header.w, 4) | (header.z >> 2 & 0x30303030);
    return {nibbles(words.x, run % 2 * 4), nibbles(words.y, run % 2 * 4),
            from_half(header.x) * (float)(scales >> run % 4 * 8 & 63),
            -from_half(header.x >> 16) * (float)(minimums >> run % 4 * 8 & 63)};
}

struct Q4_K : Decoder {
    static constexpr int BYTES = 144, STRIDE = 160, ALIGNMENT = 16;
    static constexpr bool HAS_OFFSET = true, WHOLE = true;

    static DEVICE Piece decode(const u8* bytes, int run) { return four_bits_k(bytes, bytes + 16, run); }
};

struct Q5_K : Decoder {
    static constexpr int BYTES = 176, STRIDE = 224, ALIGNMENT = 16;
    static constexpr bool HAS_OFFSET = true, WHOLE = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        Piece piece = four_bits_k(bytes, bytes + 48, run);
        uint2 fifths = ((const uint2*)(bytes + 16))[quarter()];
        piece.low |= (fifths.x >> run & 0x01010101) << 4;
        piece.high |= (fifths.y >> run & 0x01010101) << 4;
        return piece;
    }
};

struct Q6_K : Decoder {
    static constexpr int BYTES = 210, STRIDE = 240;
    static constexpr bool SPLIT = true, TWO_SCALES = true, WHOLE = true;

    static DEVICE u32 quants(const u8* bytes, int run, int first) {
        u32 low = nibbles(word_at(bytes + run / 4 * 64 + run % 2 * 32 + first), run % 4 / 2 * 4);
        u32 high = word_at(bytes + 128 + run / 4 * 32 + first) >> run % 4 * 2 & 0x03030303;
        return minus(low | high << 4, 32);
    }

    static DEVICE Piece decode(const u8* bytes, int run) {
        const signed char* scales = (const signed char*)bytes + 192 + 2 * run;
        float factor = half_at(bytes + 208);
        return {quants(bytes, run, 4 * quarter()), quants(bytes, run, 16 + 4 * quarter()),
                factor * (float)scales[0], 0, factor * (float)scales[1]};
    }
};
