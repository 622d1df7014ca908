// The encodings that store an index for every four or eight weights. `spillway_formats::dequantize`
// describes them. A grid is read through the cache, since a block of `matvec` ends too soon to earn
// back a copy.
//
// Where sixteen weights share a scale, a lane takes half of a point from each sixteen.
#pragma once
#include "decoder.cuh"

struct Grid : Decoder {
    static constexpr bool WHOLE = true, HAS_GRID = true;

    static DEVICE float odd(u32 digit) { return (float)(2 * digit + 1); }

    // No magnitude is zero, so the ones that complete the negation never carry.
    static DEVICE u32 with_signs(u32 magnitudes, u32 signs) {
        u32 ones = (signs & 15) * 0x00204081 & 0x01010101;
        return (magnitudes ^ ones * 255) + ones;
    }

    // The eighth sign makes the number of minus signs even.
    static DEVICE u32 completed(u32 seven) { return seven | __popc(seven) << 7; }

    // IQ1's digits stand for -1, 0 and 1, plus or minus an eighth. This has eight times each.
    static DEVICE u32 shifted(bool is_less) { return is_less ? 0x07fff7 : 0x0901f9; }
};

// IQ1's grid has digits of two bits.
struct IQ1_S : Grid {
    static constexpr int BYTES = 50, STRIDE = 80;

    static DEVICE Piece decode(const u8* bytes, int run, const u32* grid) {
        u32 rest = ((const u16*)bytes)[17 + run], point = bytes[2 + 4 * run + quarter()] | (rest >> 3 * quarter() & 7) << 8;
        uint2 quants = two_bits(__ldg((const u16*)grid + point), shifted(rest >> 15));
        return {quants.x, quants.y, half_at(bytes) * 0.125f * odd(rest >> 12 & 7)};
    }
};

struct IQ1_M : Grid {
    static constexpr int BYTES = 56, STRIDE = 80, ALIGNMENT = 8;
    static constexpr bool SPLIT = true, TWO_SCALES = true;

    static DEVICE Piece decode(const u8* bytes, int run, const u32* grid) {
        u32 lows = ((const u32*)bytes)[run] >> quarter() / 2 * 8, rest = ((const u16*)bytes)[16 + run] >> quarter() / 2 * 4;
        u32 points = (lows & 0x00ff00ff) | __byte_perm(rest & 0x0707, 0, 0x1404);
        const u8* halves = (const u8*)grid + quarter() % 2;
        u32 digits = __ldg(halves + 2 * (points & 0xffff)) | __ldg(halves + 2 * (points >> 16)) << 16;
        uint2 quants = two_bits(digits, shifted(rest & 8), shifted(rest & 0x800)), last = ((const uint2*)bytes)[6];
        u32 tops = (last.x >> 12 & 0x000f000f) | (last.y >> 4 & 0x0f000f00);
        u32 scales = (run < 4 ? last.x : last.y) >> (run / 2 % 2 * 16 + run % 2 * 6);
        float factor = from_half(tops | tops >> 12) * 0.125f;
        return {quants.x, quants.y, factor * odd(scales & 7), 0, factor * odd(scales >> 3 & 7)};
    }
};

struct IQ2_XXS : Grid {
    static constexpr int BYTES = 66, STRIDE = 80;

    static DEVICE Piece decode(const u8* bytes, int run, const u32* grid) {
        u32 rest = word_at(bytes + 6 + 8 * run), signs = completed(rest >> 7 * quarter() & 127);
        uint2 point = __ldg((const uint2*)grid + bytes[2 + 8 * run + quarter()]);
        return {with_signs(point.x, signs), with_signs(point.y, signs >> 4), half_at(bytes) * 0.125f * odd(rest >> 28)};
    }
};

// What IQ2_XS and IQ2_S share.
struct HalvedPoints : Grid {
    static constexpr int STRIDE = 112;
    static constexpr bool SPLIT = true, TWO_SCALES = true;

    static DEVICE u32 half(const u32* grid, u32 point, u32 signs) {
        return with_signs(__ldg(grid + quarter() % 2 + 2 * point), signs >> quarter() % 2 * 4);
    }

    static DEVICE Piece scaled(u32 low, u32 high, const u8* bytes, u32 scales) {
        float factor = half_at(bytes) * 0.125f;
        return {low, high, factor * odd(scales & 15), 0, factor * odd(scales >> 4)};
    }
};

struct IQ2_XS : HalvedPoints {
    static constexpr int BYTES = 74;

    static DEVICE Piece decode(const u8* bytes, int run, const u32* grid) {
        const u16* entries = (const u16*)bytes + 1 + 4 * run + quarter() / 2;
        auto quants = [&](u32 entry) { return half(grid, entry & 511, completed(entry >> 9)); };
        return scaled(quants(entries[0]), quants(entries[2]), bytes, bytes[66 + run]);
    }
};

struct IQ2_S : HalvedPoints {
    static constexpr int BYTES = 82;

    static DEVICE Piece decode(const u8* bytes, int run, const u32* grid) {
        const u8* own = bytes + 4 * run + quarter() / 2;
        u32 uppers = bytes[66 + run] >> quarter() / 2 * 2;
        auto quants = [&](int i) { return half(grid, own[2 + i] | (uppers >> 2 * i & 3) << 8, own[34 + i]); };
        return scaled(quants(0), quants(2), bytes, bytes[74 + run]);
    }
};

struct IQ3_XXS : Grid {
    static constexpr int BYTES = 98, STRIDE = 112;

    static DEVICE Piece decode(const u8* bytes, int run, const u32* grid) {
        u32 points = ((const u16*)bytes)[1 + 4 * run + quarter()];
        u32 rest = word_at(bytes + 66 + 4 * run), signs = completed(rest >> 7 * quarter() & 127);
        return {with_signs(__ldg(grid + (points & 255)), signs), with_signs(__ldg(grid + (points >> 8)), signs >> 4),
                half_at(bytes) * 0.25f * odd(rest >> 28)};
    }
};

struct IQ3_S : Grid {
    static constexpr int BYTES = 110, STRIDE = 144;

    static DEVICE Piece decode(const u8* bytes, int run, const u32* grid) {
        u32 points = ((const u16*)bytes)[1 + 4 * run + quarter()], ninths = bytes[66 + run] >> 2 * quarter();
        u32 signs = bytes[74 + 4 * run + quarter()], scale = bytes[106 + run / 2] >> run % 2 * 4 & 15;
        return {with_signs(__ldg(grid + ((points & 255) | (ninths & 1) << 8)), signs),
                with_signs(__ldg(grid + (points >> 8 | (ninths & 2) << 7)), signs >> 4), half_at(bytes) * odd(scale)};
    }
};
