// The arithmetic of one run of a tile. A quad has a row, and each of its lanes the sums of two tokens.
//
// The integer sums come from the matrix units, or on a card without them from dot products of four
// bytes. They are the same integers, and so give the same floats.
#pragma once
#include "blocks/decoder.cuh"
#include "portable.cuh"

// Integer sums start from the bits of ORIGIN, and so end as a float without a conversion. Its product
// with a scale is exact, and takes it out again.
//
// `low` goes with the piece's `scale`, and `high` with its `high_scale`. `factors` are the token's.
template <class F>
DEVICE void add_integers(float& sum, const Piece& piece, int low, int high, float2 factors) {
    sum = fmaf(fmaf(__int_as_float(low), piece.scale, -ORIGIN * piece.scale), factors.x, sum);
    if (F::TWO_SCALES || F::HAS_MINIMUMS) {
        sum = fmaf(fmaf(__int_as_float(high), piece.high_scale, -ORIGIN * piece.high_scale), factors.x, sum);
    }
    if (F::HAS_OFFSET) sum = fmaf(piece.offset, factors.y, sum);
}

// The activations that meet this lane's piece, from the 32 of a run.
template <class F>
DEVICE uint2 load_quants(const u8* run) {
    if (!F::SPLIT) return ((const uint2*)run)[quarter()];
    return make_uint2(((const u32*)run)[quarter()], ((const u32*)run)[4 + quarter()]);
}

// With the matrix units. `quants` are of the quad's token, and `factors` of the lane's two.
template <class F>
DEVICE void add_run(float (&sums)[2], const Piece& piece, uint2 quants, float4 factors) {
    const int origin = __float_as_int(ORIGIN);
    int low[2] = {origin, origin}, high[2] = {origin, origin};
    multiply_bytes(low, piece.low, quants.x);
    multiply_bytes(F::TWO_SCALES ? high : low, piece.high, quants.y);
    if (F::HAS_MINIMUMS) multiply_bytes(high, piece.minimums, quants.x), multiply_bytes(high, piece.minimums, quants.y);
    add_integers<F>(sums[0], piece, low[0], high[0], make_float2(factors.x, factors.y));
    add_integers<F>(sums[1], piece, low[1], high[1], make_float2(factors.z, factors.w));
}

// What `add_run` does for one lane's piece and one token, without the matrix units.
template <class F>
DEVICE void add_dots(int& low, int& high, const Piece& piece, uint2 quants) {
    low = dot_bytes(piece.low, quants.x, low);
    int& second = F::TWO_SCALES ? high : low;
    second = dot_bytes(piece.high, quants.y, second);
    if (F::HAS_MINIMUMS) high = dot_bytes(piece.minimums, quants.y, dot_bytes(piece.minimums, quants.x, high));
}

// For a lone token, a quad adds up its lanes' dot products.
template <class F>
DEVICE void add_lone_run(float& sum, const Piece& piece, const u8* quants, float2 factors) {
    int low = __float_as_int(ORIGIN) / 4, high = low;
    add_dots<F>(low, high, piece, load_quants<F>(quants));
    add_integers<F>(sum, piece, sum_lanes<4>(low), F::TWO_SCALES || F::HAS_MINIMUMS ? sum_lanes<4>(high) : 0, factors);
}

// For more tokens, each lane gathers its quad's pieces once, and then needs no other lane.
template <class F>
struct WholeRun {
    Piece pieces[4];

    DEVICE WholeRun(const Piece& own) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pieces[i] = own, pieces[i].low = from_quarter(own.low, i), pieces[i].high = from_quarter(own.high, i);
            if (F::HAS_MINIMUMS) pieces[i].minimums = from_quarter(own.minimums, i);
        }
    }

    DEVICE void add(float& sum, const u8* quants, float2 factors) const {
        uint4 a = ((const uint4*)quants)[0], b = ((const uint4*)quants)[1];
        u32 words[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
        int low = __float_as_int(ORIGIN), high = low;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            add_dots<F>(low, high, pieces[i], make_uint2(words[F::SPLIT ? i : 2 * i], words[F::SPLIT ? 4 + i : 2 * i + 1]));
        }
        add_integers<F>(sum, pieces[0], low, high, factors);
    }
};
