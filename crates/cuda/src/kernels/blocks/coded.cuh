// The encodings whose nibbles are indices. `spillway_formats::codebooks` has what they stand for.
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

// Half of the power of two, since the codebook is doubled. As on the CPU, an exponent of 0 gives zero.
DEVICE float mxfp4_scale(u32 exponent) { return __uint_as_float(exponent << 23) * 0.5f; }

struct MXFP4 : Decoder {
    static constexpr int BYTES = 136, STRIDE = 176, ALIGNMENT = 1;
    static constexpr bool SPLIT = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8 *block = bytes + 17 * run, *quants = block + 1 + 4 * quarter();
        u32 lead = (u64)quants % 4;
        const u32* words = (const u32*)(quants - lead);
        return Mxfp4Values::split(__byte_perm(words[0], words[1], 0x3210 + 0x1111 * lead), mxfp4_scale(*block));
    }
};

struct MXFP4_PLANAR : Decoder {
    static constexpr int BYTES = 128, STRIDE = 208, ALIGNMENT = 16, PLANES = 2;
    using Scales = u8;

    static DEVICE float2 factors(u32 exponent) { return make_float2(mxfp4_scale(exponent), 0); }

    static DEVICE Piece decode(const u8* bytes, int run, float2 factors) {
        u32 word = ((const u32*)bytes)[4 * run + quarter()];
        return {Mxfp4Values::four(word), Mxfp4Values::four(word >> 16), factors.x};
    }
};

// Half of an E4M3 float without its sign, since the codebook is doubled. The code of NaN gives 240.
DEVICE float half_of_e4m3(u32 byte) { return from_half((byte & 127) << 7) * 128; }

struct NVFP4 : Decoder {
    static constexpr int BYTES = 144, STRIDE = 176, ALIGNMENT = 4;
    static constexpr bool SPLIT = true, TWO_SCALES = true;

    static DEVICE Piece decode(const u8* bytes, int run) {
        const u8* block = bytes + run / 2 * 36;
        const u32* words = (const u32*)block + 1 + run % 2 * 4 + quarter() % 2;
        u32 codes = ((const u16*)block)[run % 2], shift = quarter() / 2 * 4;
        auto scale = [](u32 code) { return code == 127 ? 0 : half_of_e4m3(code); };
        Piece piece = Mxfp4Values::split(nibbles(words[0], shift) | nibbles(words[2], shift) << 4, scale(codes & 255));
        piece.high_scale = scale(codes >> 8);
        return piece;
    }
};

struct NVFP4_PLANAR : Decoder {
    static constexpr int BYTES = 128, STRIDE = 208, ALIGNMENT = 16, PLANES = 2;
    static constexpr bool SPLIT = true, TWO_SCALES = true;
    using Scales = u16;

    static DEVICE float2 factors(u32 codes) {
        auto scale = [](u32 code) {
            return __uint_as_float((code & 127) == 127 ? 0x7fc00000 : __float_as_uint(half_of_e4m3(code)) | code >> 7 << 31);
        };
        return make_float2(scale(codes & 255), scale(codes >> 8));
    }

    static DEVICE Piece decode(const u8* bytes, int run, float2 factors) {
        const u16* quants = (const u16*)bytes + 8 * run + quarter();
        return {Mxfp4Values::four(quants[0]), Mxfp4Values::four(quants[4]), factors.x, 0, factors.y};
    }
};
