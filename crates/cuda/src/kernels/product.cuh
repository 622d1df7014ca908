// What `matvec` and `matmul` share, which is all of the arithmetic.
//
// A run's products are summed exactly, in integers. A segment is a chain over its runs from zero,
// and an output is the sum of its segments from left to right. So a token's result is the same in
// either kernel, however the segments are dealt out to warps.
#pragma once
#include "blocks/decoder.cuh"
#include "quantize.cuh"

// The rows of weights that a warp multiplies at once.
HOST constexpr int TILE = 8;

HOST enum Element : u32 { F32, F16, BF16 };

// One matrix and its input. A launch has several, one after another in its blocks.
HOST struct Part {
    // Addresses, or offsets in a job's slot.
    u64 planes[3];
    // IQ3_S's magnitudes.
    const u32* grid;
    Selection selection;
    Input input;
    // The input's rows, if an earlier kernel has quantized them. `matmul` needs that.
    const Segment* quantized;
    float* out;
    // If there is one, `sum += sum_scale * out`.
    float* sum;
    float sum_scale;
    u32 rows;
    // Of float weights, or of planar scales and biases.
    Element element;
    u32 is_float;
    // A planar group has `1 << group_shift` runs.
    u32 group_shift;
    u32 blocks, block_rows, block_tokens;
};

HOST struct Products {
    Part parts[4];
};

// A block's share of a part.
struct Work {
    const Part& part;
    u64 slot;
    u32 first_row, rows, first_token, tokens, segments;

    DEVICE u32 out_row(u32 token) const { return part.selection.row(first_token + token); }
    DEVICE u32 input_row(u32 token) const { return out_row(token) / part.selection.divisor; }
    DEVICE const u8* plane(int index) const { return (const u8*)(slot + part.planes[index]); }
    // A tile that passes the end of the matrix repeats its last row.
    DEVICE u64 weight_row(u32 row) const { return first_row + min(row, rows - 1); }
};

DEVICE Work find_work(const Products& products) {
    u32 block = blockIdx.x, index = 0;
    while (block >= products.parts[index].blocks) block -= products.parts[index++].blocks;
    const Part& part = products.parts[index];
    u32 row_blocks = divide_up(part.rows, part.block_rows);
    u32 token_blocks = divide_up(part.selection.job_rows, part.block_tokens);
    if (part.selection.jobs) await_earlier_kernels();
    Job job = part.selection.job(block / row_blocks / token_blocks);
    u32 row = block % row_blocks * part.block_rows;
    u32 token = min(block / row_blocks % token_blocks * part.block_tokens, job.count);
    return {part, job.slot, row, min(part.block_rows, part.rows - row), job.first + token,
            min(part.block_tokens, job.count - token), divide_up(part.input.columns, SEGMENT)};
}

DEVICE float widen(u32 bits, Element element) {
    return element == F16 ? from_half(bits) : __uint_as_float(element == F32 ? bits : bits << 16);
}

// One segment of a tile, on its way to shared memory in aligned 16-byte loads. Each quad has a row.
template <class F>
struct Fetched {
    static constexpr int CHUNKS = (F::BYTES + 16 - F::ALIGNMENT + 15) / 16;
    static_assert(16 * CHUNKS + (F::PLANES > 1 ? 8 * RUNS : 0) <= F::STRIDE, "a row must fit its room");

    uint4 chunks[(CHUNKS + 3) / 4];
    u32 factors[2][2];
    u32 lead;

    DEVICE void load(const Work& work, u32 tile, u32 segment) {
        const Part& part = work.part;
        u32 row_bytes = part.input.columns * F::BYTES / SEGMENT;
        u64 row = work.weight_row(tile * TILE + quad());
        const u8* start = work.plane(0) + row * row_bytes + segment * F::BYTES;
        lead = F::ALIGNMENT == 16 ? 0 : (u64)start % 16;
        u32 end = lead + (F::WHOLE ? F::BYTES : min((u32)F::BYTES, row_bytes - segment * F::BYTES));
#pragma unroll
        for (int i = 0; 4 * i < CHUNKS; i++) {
            u32 chunk = 4 * i + quarter();
            chunks[i] = make_uint4(0, 0, 0, 0);
            if (16 * chunk < end) chunks[i] = __ldg((const uint4*)(start - lead) + chunk);
        }
        if (F::PLANES == 1) return;
        u32 runs = part.input.columns / RUN;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            u64 group = (row * runs + min(segment * RUNS + 2 * quarter() + i, runs - 1)) >> part.group_shift;
#pragma unroll
            for (int plane = 0; plane < (F::PLANES == 2 ? 1 : 2); plane++) {
                const u8* from = work.plane(1 + plane);
                factors[i][plane] = F::PLANES == 2         ? __ldg(from + group)
                                    : part.element == F32 ? __ldg((const u32*)from + group)
                                                          : __ldg((const u16*)from + group);
            }
        }
    }

    // Gives the start of this lane's row, which may be read after a barrier.
    DEVICE const u8* store(uint4* stage, Element element) const {
        uint4* row = stage + quad() * (F::STRIDE / 16);
#pragma unroll
        for (int i = 0; 4 * i < CHUNKS; i++) {
            if (4 * i + quarter() < CHUNKS) row[4 * i + quarter()] = chunks[i];
        }
        if (F::PLANES == 2) {
            auto scale = [&](int i) { return __float_as_uint(power_of_two(factors[i][0])); };
            row[CHUNKS + quarter()] = make_uint4(scale(0), 0, scale(1), 0);
        } else if (F::PLANES == 3) {
            auto scale = [&](int i) { return __float_as_uint(widen(factors[i][0], element)) & ~3u; };
            auto bias = [&](int i) { return __float_as_uint(widen(factors[i][1], element)); };
            row[CHUNKS + quarter()] = make_uint4(scale(0), bias(0), scale(1), bias(1));
        }
        return (const u8*)row + lead;
    }
};

// Past the end of a row there are only stray bytes, which must count as zeros.
template <class F>
DEVICE Piece decode(const u8* bytes, const Work& work, u32 segment, int run) {
    Piece piece;
    if constexpr (F::HAS_GRID) {
        piece = F::decode(bytes, run, work.part.grid);
    } else {
        piece = F::decode(bytes, run);
    }
    if (!F::WHOLE && segment * SEGMENT + run * RUN >= work.part.input.columns) {
        piece.scale = piece.offset = 0;
    }
    return piece;
}

// The activations that meet this lane's piece, from the 32 of a run.
template <class F>
DEVICE uint2 load_quants(const u8* run) {
    if (!F::SPLIT) return ((const uint2*)run)[quarter()];
    return make_uint2(((const u32*)run)[quarter()], ((const u32*)run)[4 + quarter()]);
}

// Integer sums start from the bits of this float, and so end as a float without a conversion.
// Its product with a scale is exact, and takes it out again.
constexpr float ORIGIN = 12582912.0f;

// Adds one run to the sums of a row and two tokens. `factors` are those of the two tokens.
template <class F>
DEVICE void add_run(float (&sums)[2], const Piece& piece, uint2 quants, float4 factors) {
    const int origin = __float_as_int(ORIGIN);
    int low[2] = {origin, origin}, high[2] = {origin, origin};
    multiply_bytes(low, piece.low, quants.x);
    multiply_bytes(F::TWO_SCALES ? high : low, piece.high, quants.y);
    if (F::HAS_MINIMUMS) multiply_bytes(high, piece.minimums, quants.x), multiply_bytes(high, piece.minimums, quants.y);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float scale = i ? factors.z : factors.x, total = i ? factors.w : factors.y;
        sums[i] = fmaf(fmaf(__int_as_float(low[i]), piece.scale, -ORIGIN * piece.scale), scale, sums[i]);
        if (F::TWO_SCALES || F::HAS_MINIMUMS) {
            float dot = fmaf(__int_as_float(high[i]), piece.high_scale, -ORIGIN * piece.high_scale);
            sums[i] = fmaf(dot, scale, sums[i]);
        }
        if (F::HAS_OFFSET) sums[i] = fmaf(piece.offset, total, sums[i]);
    }
}
