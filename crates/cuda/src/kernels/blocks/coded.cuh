// The encodings whose quants are indices. `spillway_formats::codebooks` has what they stand for.
#pragma once
#include "decoder.cuh"

// Sixteen signed bytes, the first one lowest.
template <u32 A, u32 B, u32 C, u32 D>
struct Codebook {
    // The values of a word's four lowest nibbles.
    static DEVICE u32 four(u32 word) {
        return __byte_perm(__byte_perm(A, B, word), __byte_perm(C, D, word), 0x3210 | (word >> 1 & 0x4444));
    }

    // The values of a word's low nibbles, and those of its high ones.
    static DEVICE Piece split(u32 word, float scale) {
        u32 first = four(word), second = four(word >> 16);
        return {__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531), scale};
    }
};

using Iq4Values = Codebook<0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535>;
using Mxfp4Values = Codebook<0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc>;

struct IQ4_NL : Decoder {
    static constexpr int BYTES = 144, STRIDE = 176;
    static constexpr bool SPLIT = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8* block = bytes + 18 * run;
        return Iq4Values::split(word_at(block + 2 + 4 * quarter()), half_at(block));
    }
};

struct IQ4_XS : Decoder {
    static constexpr int BYTES = 136, STRIDE = 144, ALIGNMENT = 8;
    static constexpr bool SPLIT = true, WHOLE = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        uint2 header = *(const uint2*)bytes;
        int scale = (header.y >> 4 * run & 15) | (header.x >> (16 + 2 * run) & 3) << 4;
        return Iq4Values::split(((const u32*)bytes)[2 + 4 * run + quarter()], from_half(header.x) * (float)(scale - 32));
    }
};

struct IQ3_S : Decoder {
    static constexpr int BYTES = 110, STRIDE = 144;
    static constexpr bool WHOLE = true, HAS_GRID = true;

    // No magnitude is zero, so the ones that complete the negation never carry.
    static DEVICE u32 with_signs(u32 magnitudes, u32 signs) {
        u32 ones = (signs & 15) * 0x00204081 & 0x01010101;
        return (magnitudes ^ ones * 255) + ones;
    }

    static DEVICE Piece decode(const u8* bytes, int run, const u32* grid) {
        u32 points = ((const u16*)bytes)[1 + 4 * run + quarter()], ninths = bytes[66 + run] >> 2 * quarter();
        u32 signs = bytes[74 + 4 * run + quarter()], scale = bytes[106 + run / 2] >> run % 2 * 4 & 15;
        return {with_signs(__ldg(grid + ((points & 255) | (ninths & 1) << 8)), signs),
                with_signs(__ldg(grid + (points >> 8 | (ninths & 2) << 7)), signs >> 4),
                half_at(bytes) * (float)(2 * scale + 1)};
    }
};

struct MXFP4 : Decoder {
    static constexpr int BYTES = 136, STRIDE = 176, ALIGNMENT = 1;
    static constexpr bool SPLIT = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8 *block = bytes + 17 * run, *quants = block + 1 + 4 * quarter();
        u32 lead = (u64)quants % 4;
        const u32* words = (const u32*)(quants - lead);
        return Mxfp4Values::split(__byte_perm(words[0], words[1], 0x3210 + 0x1111 * lead), power_of_two(*block));
    }
};

struct MXFP4_PLANAR : Decoder {
    static constexpr int BYTES = 128, STRIDE = 208, ALIGNMENT = 16, PLANES = 2;

    static DEVICE Piece decode(const u8* bytes, int run) {
        u32 word = ((const u32*)bytes)[4 * run + quarter()];
        return {Mxfp4Values::four(word), Mxfp4Values::four(word >> 16), ((const float2*)(bytes + BYTES))[run].x};
    }
};
