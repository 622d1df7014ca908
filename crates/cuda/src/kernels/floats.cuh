// The products of float weights, for any number of tokens.
#pragma once
#include "matvec.cuh"

// 2 to the power of `exponent - 128`.
DEVICE float power_of_two(u32 exponent) { return __uint_as_float(exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23); }

// E4M3, with a scale for each tile.
struct EightBitFloats {
    static DEVICE u32 bytes(const Part&) { return 1; }

    static DEVICE float scale(const Work& work, u32 row, u32 column) {
        const Part& part = work.part;
        if (part.element == ABSENT) return 1;
        u32 across = ((part.input.columns - 1) / RUN >> part.group_shift) + 1;
        u32 tile = ((row + part.lead) >> part.row_shift) * across + (column / RUN >> part.group_shift);
        const u8* scales = work.plane(1);
        if (part.element == EXPONENT) return 2 * power_of_two(__ldg(scales + tile));
        return widen(part.element == F32 ? __ldg((const u32*)scales + tile) : __ldg((const u16*)scales + tile), part.element);
    }

    // With its exponent one place lower, a weight is an `f16` of a 256th of its value.
    static DEVICE uint4 four(u32 word, float scale) {
        u32 odd = (word & 0x80008000) | (word >> 1 & 0x3f803f80), even = (word << 8 & 0x80008000) | (word << 7 & 0x3f803f80);
        auto weight = [&](u32 half) { return __float_as_uint(from_half(half) * scale); };
        return make_uint4(weight(even), weight(odd), weight(even >> 16), weight(odd >> 16));
    }

    static DEVICE void load(uint4 (&words)[TILE][2], const Work& work, u32 first_row, u32 column) {
        uint2 bytes[TILE];
#pragma unroll
        for (int row = 0; row < TILE; row++) {
            bytes[row] = __ldg((const uint2*)(work.plane(0) + work.weight_row(first_row + row) * work.part.input.columns + column));
        }
        // The four lanes of a run find the scales of two rows each.
        float own[2];
#pragma unroll
        for (int i = 0; i < 2; i++) own[i] = 256 * scale(work, work.weight_row(first_row + 4 * i + quarter()), column);
#pragma unroll
        for (int row = 0; row < TILE; row++) {
            float factor = __uint_as_float(from_quarter(__float_as_uint(own[row / 4]), row % 4));
            words[row][0] = four(bytes[row].x, factor), words[row][1] = four(bytes[row].y, factor);
        }
    }
};

EAGER_KERNEL(floats, THREADS, 2, Products) {
    __shared__ Norms norms;
    Work work = find_work(a);
    if (work.tokens == 0) return;
    if (work.part.storage == FLOATS) {
        sum_floats<TILE, PlainFloats>(work, norms);
    } else {
        sum_floats<TILE, EightBitFloats>(work, norms);
    }
    write_sums(work, norms);
}
