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
    // Whether `high` has a scale of its own, which needs SPLIT.
    static constexpr bool TWO_SCALES = false;
    // Whether each weight also has `high_scale * minimum`, which may differ among a run's lanes.
    static constexpr bool HAS_MINIMUMS = false;
    // Whether `decode` takes a table too.
    static constexpr bool HAS_GRID = false;
    // Whether a row is whole segments.
    static constexpr bool WHOLE = false;
    // With 2, each run has a `Scales` in a plane of its own, which `factors` makes two floats. With 3,
    // scales and biases have a plane each. Either way `decode` takes the run's two floats too.
    static constexpr int PLANES = 1;
};

DEVICE float half_at(const u8* bytes) { return from_half(*(const u16*)bytes); }

// Four bytes at an even address.
DEVICE u32 word_at(const u8* bytes) {
    return ((const u16*)bytes)[0] | (u32)((const u16*)bytes)[1] << 16;
}

DEVICE u32 nibbles(u32 word, int shift) { return word >> shift & 0x0f0f0f0f; }

// Subtracts `amount` from each of four small bytes.
DEVICE u32 minus(u32 word, u32 amount) { return (word + (128 - amount) * 0x01010101) ^ 0x80808080; }

// Looks up the four digits of two bits in byte 0 of `digits`, and those in byte 2. `low` and `high`
// have a byte for each digit.
DEVICE uint2 two_bits(u32 digits, u32 low, u32 high) {
    u32 pairs = (digits | digits << 4) & 0x0f0f0f0f, selectors = (pairs | pairs << 2) & 0x33333333;
    return make_uint2(__byte_perm(low, 0, selectors), __byte_perm(high, 0, selectors >> 16));
}

// The same for eight digits in a row.
DEVICE uint2 two_bits(u32 digits, u32 values) { return two_bits(__byte_perm(digits, 0, 0x4140), values, values); }
