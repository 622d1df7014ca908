// Products of float weights and many tokens, bound by the float arithmetic. A block has 64 rows and
// up to 32 tokens, and takes a segment at a time. As in `sum_floats`, a lane keeps eight columns of
// eight rows, and every sum has the same order.
#pragma once
#include "floats.cuh"

HOST constexpr int FLOAT_ROWS = WARPS * TILE;
HOST constexpr int FLOAT_TOKENS = 32;

struct FloatTile {
    // A lane's eight inputs are in two halves, so that a warp reads neighbours.
    float4 inputs[FLOAT_TOKENS][2][32];
    float totals[FLOAT_TOKENS][FLOAT_ROWS];
};

// Adds a segment to two tokens' totals. Each half of the warp ends up with one of them.
DEVICE void add_two_tokens(FloatTile& tile, const uint4 (&words)[TILE][2], u32 first_token) {
    u32 own = first_token + lane() / 16;
    float sums[2][TILE];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float4 a = tile.inputs[own ^ i][0][lane()], b = tile.inputs[own ^ i][1][lane()];
        float x[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
        for (int row = 0; row < TILE; row++) {
            uint4 low = words[row][0], high = words[row][1];
            u32 weights[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            sums[i][row] = 0;
#pragma unroll
            for (int j = 0; j < 8; j++) sums[i][row] = fmaf(__uint_as_float(weights[j]), x[j], sums[i][row]);
        }
    }
#pragma unroll
    for (int row = 0; row < TILE; row++) sums[0][row] += exchange(sums[1][row], 16);
    float sum = sum_rows<TILE, 16>(sums[0]);
    if (lane() % 2 == 0) tile.totals[own][warp() * TILE + lane() % 16 / 2] += sum;
}

KERNEL(float_tiles, THREADS, 2, Products) {
    __shared__ FloatTile tile;
    Work work = find_work(a);
    if (work.tokens == 0) return;
    const Part& part = work.part;
    u32 pairs = divide_up(work.tokens, 2);
    for (u32 item = threadIdx.x; item < 2 * pairs * FLOAT_ROWS; item += THREADS) tile.totals[item / FLOAT_ROWS][item % FLOAT_ROWS] = 0;
    // A warp copies every eighth token, and a quad's lanes know where one each of those is.
    u32 input_row = work.input_row(min((u32)(warp() + WARPS * quarter()), work.tokens - 1));
#pragma unroll 1
    for (u32 segment = 0; segment < work.segments; segment++) {
        float x[FLOAT_TOKENS / WARPS][8];
#pragma unroll
        for (int i = 0; i < FLOAT_TOKENS / WARPS; i++) load_input(x[i], part.input, from_quarter(input_row, i), segment, 1);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < FLOAT_TOKENS / WARPS * 2; i++) {
            const float* four = x[i / 2] + i % 2 * 4;
            tile.inputs[warp() + i / 2 * WARPS][i % 2][lane()] = make_float4(four[0], four[1], four[2], four[3]);
        }
        uint4 words[TILE][2];
        u32 column = min(segment * SEGMENT + 8 * lane(), part.input.columns - 8);
        if (part.storage == FLOATS) {
            PlainFloats::load(words, work, warp() * TILE, column);
        } else {
            EightBitFloats::load(words, work, warp() * TILE, column);
        }
        __syncthreads();
#pragma unroll 1
        for (u32 pair = 0; pair < pairs; pair++) add_two_tokens(tile, words, 2 * pair);
    }
    __syncthreads();
    float scale = work.tensor_scale();
#pragma unroll 1
    for (u32 item = threadIdx.x; item < work.tokens * FLOAT_ROWS; item += THREADS) {
        u32 token = item / FLOAT_ROWS, row = item % FLOAT_ROWS;
        if (row < work.rows) part.out[(u64)work.out_row(token) * part.rows + work.first_row + row] = tile.totals[token][row] * scale;
    }
}
