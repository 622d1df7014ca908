// What `matvec` and `matmul` share: their arguments, and the way of the weights to a decoder.
//
// A run's products are summed exactly, in integers. A segment is a chain over its runs from zero,
// and an output is the sum of its segments from left to right. So a token's result is the same in
// either kernel, however the segments are dealt out to warps.
#pragma once
#include "quantize.cuh"
#include "run.cuh"

// The rows of weights that a warp multiplies at once.
HOST constexpr int TILE = 8;

HOST enum Storage : u32 { QUANTS, FLOATS, EIGHT_BIT_FLOATS };
// The last two are only for the scales of eight-bit floats: a power of two in a byte, or none at all.
HOST enum Element : u32 { F32, F16, BF16, EXPONENT, ABSENT };

// One matrix and its input. A launch has several, one after another in its blocks.
HOST struct Part {
    // Addresses, or offsets in a job's slot.
    u64 planes[3];
    // The table of an encoding that has one.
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
    Storage storage;
    // A planar group has `1 << group_shift` runs. With eight-bit floats it also has `1 << row_shift`
    // rows, and the matrix starts `lead` rows into its first.
    u32 group_shift, row_shift, lead;
    // Unless it is zero, outputs are multiplied by it, and multiplied or divided by the last plane's float.
    float constant;
    u32 divides;
    u32 blocks, block_rows, block_tokens;
    // A dense matrix may have several groups of `group_rows`, each a job. A token then has a row of the
    // input and of the output for each. Otherwise there is one, and no rows lie between jobs.
    u32 groups, group_rows;
};

HOST struct Products {
    Part parts[4];
};

// A block's share of a part.
struct Work {
    const Part& part;
    u64 slot;
    u32 first_row, rows, first_token, tokens, segments, first_weight_row;

    DEVICE u32 out_row(u32 token) const { return part.selection.row(first_token + token * part.groups); }
    DEVICE u32 input_row(u32 token) const { return out_row(token) / part.selection.divisor; }
    DEVICE const u8* plane(int index) const { return (const u8*)(slot + part.planes[index]); }
    // A tile that passes the end of the matrix repeats its last row.
    DEVICE u64 weight_row(u32 row) const { return first_weight_row + min(row, rows - 1); }

    DEVICE float tensor_scale() const {
        if (part.constant == 0) return 1;
        float own = __ldg((const float*)plane(2));
        return part.divides ? part.constant / own : part.constant * own;
    }
};

DEVICE Work find_work(const Products& products) {
    u32 block = blockIdx.x, index = 0;
    while (block >= products.parts[index].blocks) block -= products.parts[index++].blocks;
    const Part& part = products.parts[index];
    u32 row_blocks = divide_up(part.rows, part.block_rows);
    u32 token_blocks = divide_up(part.selection.job_rows, part.block_tokens);
    if (part.selection.jobs) await_earlier_kernels();
    u32 number = block / row_blocks / token_blocks;
    Job job = part.selection.job(number);
    u32 row = block % row_blocks * part.block_rows;
    u32 token = min(block / row_blocks % token_blocks * part.block_tokens, job.count);
    return {part, job.slot, row, min(part.block_rows, part.rows - row), job.first + token * part.groups,
            min(part.block_tokens, job.count - token), divide_up(part.input.columns, SEGMENT), row + number * part.group_rows};
}

DEVICE float widen(u32 bits, Element element) {
    return element == F16 ? from_half(bits) : __uint_as_float(element == F32 ? bits : bits << 16);
}

// A row's segment in shared memory.
struct Staged {
    const u8* bytes;
    // Each run's, if the encoding has planes.
    const float2* factors;
};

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
            if constexpr (F::PLANES == 2) {
                factors[i][0] = __ldg((const typename F::Scales*)work.plane(1) + group);
            } else {
#pragma unroll
                for (int plane = 0; plane < 2; plane++) {
                    const u8* from = work.plane(1 + plane);
                    factors[i][plane] = part.element == F32 ? __ldg((const u32*)from + group) : __ldg((const u16*)from + group);
                }
            }
        }
    }

    // Gives this lane's row, which may be read after a barrier.
    DEVICE Staged store(uint4* stage, Element element) const {
        uint4* row = stage + quad() * (F::STRIDE / 16);
#pragma unroll
        for (int i = 0; 4 * i < CHUNKS; i++) {
            if (4 * i + quarter() < CHUNKS) row[4 * i + quarter()] = chunks[i];
        }
        if constexpr (F::PLANES == 2) {
            float2 first = F::factors(factors[0][0]), second = F::factors(factors[1][0]);
            ((float4*)row)[CHUNKS + quarter()] = make_float4(first.x, first.y, second.x, second.y);
        } else if (F::PLANES == 3) {
            auto scale = [&](int i) { return __float_as_uint(widen(factors[i][0], element)) & ~3u; };
            auto bias = [&](int i) { return __float_as_uint(widen(factors[i][1], element)); };
            row[CHUNKS + quarter()] = make_uint4(scale(0), bias(0), scale(1), bias(1));
        }
        return {(const u8*)row + lead, (const float2*)(row + CHUNKS)};
    }
};

// Past the end of a row there are only stray bytes, which must count as zeros.
template <class F>
DEVICE Piece decode(const Staged& row, const Work& work, u32 segment, int run) {
    Piece piece;
    if constexpr (F::HAS_GRID) {
        piece = F::decode(row.bytes, run, work.part.grid);
    } else if constexpr (F::PLANES > 1) {
        piece = F::decode(row.bytes, run, row.factors[run]);
    } else {
        piece = F::decode(row.bytes, run);
    }
    if (!F::WHOLE && segment * SEGMENT + run * RUN >= work.part.input.columns) {
        piece.scale = piece.offset = piece.high_scale = 0;
    }
    return piece;
}
