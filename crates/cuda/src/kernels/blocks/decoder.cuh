// What a quantized encoding tells the product loops. Each has:
//
//   BYTES    the size of 256 weights
//   STRIDE   the room for them in shared memory, chosen against bank conflicts
//   decode   one lane's eight weights of a run, from those bytes
#pragma once
#include "../common.cuh"

// Eight signed bytes. A weight is `scale * byte + offset`.
struct Piece {
    u32 low, high;
    // A scale has at most 22 significant bits.
    float scale, offset, high_scale;
    // Four equal bytes.
    u32 minimums;
};

struct Decoder {
    // 256 weights start on a multiple of so many bytes.
    static constexpr int ALIGNMENT = 2;
    // Lane t has weights 8t to 8t + 7 of a run; if SPLIT, four from 4t and four from 16 + 4t.
    static constexpr bool SPLIT = false;
    static constexpr bool HAS_OFFSET = false;
    // Whether `high` has a scale of its own.
    static constexpr bool TWO_SCALES = false;
    // Whether each weight also has `high_scale * minimum`, which may differ among a run's lanes.
    static constexpr bool HAS_MINIMUMS = false;
    // Whether `decode` takes a table too.
    static constexpr bool HAS_GRID = false;
    // Whether a row is whole segments.
    static constexpr bool WHOLE = false;
    // With 2, exponents lie in a plane of their own, and with 3 scales and biases do. `decode` finds
    // each run's scale and bias after the bytes, as floats.
    static constexpr int PLANES = 1;
};

DEVICE float half_at(const u8* bytes) { return from_half(*(const u16*)bytes); }

// 2 to the power of `exponent - 128`.
DEVICE float power_of_two(u32 exponent) { return __uint_as_float(exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23); }

// Four bytes at an even address.
DEVICE u32 word_at(const u8* bytes) {
    return ((const u16*)bytes)[0] | (u32)((const u16*)bytes)[1] << 16;
}

DEVICE u32 nibbles(u32 word, int shift) { return word >> shift & 0x0f0f0f0f; }

// Subtracts `amount` from each of four small bytes.
DEVICE u32 minus(u32 word, u32 amount) { return (word + (128 - amount) * 0x01010101) ^ 0x80808080; }
