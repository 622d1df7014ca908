// Products of many tokens, bound by the float arithmetic between the matrix instructions. A block
// has 128 rows and up to 64 tokens, whose input is already in segments. A warp decodes each run of
// its 16 rows once for all of them.
#pragma once
#include "product.cuh"

HOST constexpr int MANY_TOKENS = 64;

struct StagedInputs {
    // The padding spreads the tokens over the banks.
    uint4 quants[MANY_TOKENS][SEGMENT / 16 + 2];
    uint2 factors[RUNS][MANY_TOKENS];
};

// One run of a warp's two tiles, on a card without matrix units.
template <class F>
DEVICE void add_whole_runs(float (&sums)[MANY_TOKENS / 8][2][2], const Piece (&pieces)[2], const StagedInputs& inputs,
                           int run, u32 tokens) {
    WholeRun<F> upper(pieces[0]), lower(pieces[1]);
#pragma unroll
    for (int i = 0; i < MANY_TOKENS / 4; i++) {
        if (i % 2 == 0 && 4 * i >= tokens) break;
        const u8* quants = (const u8*)inputs.quants[4 * i + quarter()] + run * RUN;
        float2 factors = ((const float2*)inputs.factors[run])[i / 2 * 8 + 2 * quarter() + i % 2];
        upper.add(sums[i / 2][0][i % 2], quants, factors);
        lower.add(sums[i / 2][1][i % 2], quants, factors);
    }
}

template <class F>
DEVICE void multiply_tiles(const Work& work) {
    __shared__ uint4 stages[WARPS][2][TILE * F::STRIDE / 16];
    StagedInputs& inputs = *(StagedInputs*)launch_memory();
    const Part& part = work.part;
    // Four threads copy each token.
    u32 copied = threadIdx.x / 4;
    // Without matrix units a quad reads every other token at once, so those lie side by side.
    u32 place = has_matrix_units() ? copied : copied / 8 * 8 + copied % 2 * 4 + copied % 8 / 2;
    const Segment* source = part.quantized;
    source += (u64)work.input_row(min(copied, work.tokens - 1)) * work.segments;

    float totals[MANY_TOKENS / 8][2][2] = {};
#pragma unroll 1
    for (u32 segment = 0; segment < work.segments; segment++) {
        Fetched<F> fetched[2];
        uint4 chunks[5];
#pragma unroll
        for (int tile = 0; tile < 2; tile++) fetched[tile].load(work, 2 * warp() + tile, segment);
#pragma unroll
        for (int i = 0; i < 5; i++) chunks[i] = ((const uint4*)(source + segment))[4 * i + quarter()];
        __syncthreads();
        Staged rows[2];
#pragma unroll
        for (int tile = 0; tile < 2; tile++) rows[tile] = fetched[tile].store(stages[warp()][tile], part.element);
#pragma unroll
        for (int i = 0; i < 4; i++) inputs.quants[place][4 * i + quarter()] = chunks[i];
        inputs.factors[2 * quarter()][copied] = make_uint2(chunks[4].x, chunks[4].y);
        inputs.factors[2 * quarter() + 1][copied] = make_uint2(chunks[4].z, chunks[4].w);
        __syncthreads();

        float sums[MANY_TOKENS / 8][2][2] = {};
#pragma unroll 1
        for (int run = 0; run < RUNS; run++) {
            Piece pieces[2] = {decode<F>(rows[0], work, segment, run), decode<F>(rows[1], work, segment, run)};
            if (!has_matrix_units()) {
                add_whole_runs<F>(sums, pieces, inputs, run, work.tokens);
                continue;
            }
#pragma unroll
            for (int group = 0; group < MANY_TOKENS / 8; group++) {
                if (group % 2 == 0 && 8 * group >= work.tokens) break;
                uint2 quants = load_quants<F>((const u8*)inputs.quants[8 * group + quad()] + run * RUN);
                float4 factors = ((const float4*)inputs.factors[run])[4 * group + quarter()];
                add_run<F>(sums[group][0], pieces[0], quants, factors);
                add_run<F>(sums[group][1], pieces[1], quants, factors);
            }
        }
#pragma unroll
        for (int i = 0; i < MANY_TOKENS / 2; i++) totals[i / 4][i / 2 % 2][i % 2] += sums[i / 4][i / 2 % 2][i % 2];
    }

    u32 row = 2 * TILE * warp() + quad();
    float scale = work.tensor_scale();
#pragma unroll
    for (int i = 0; i < MANY_TOKENS / 4; i++) {
        u32 token = i / 2 * 8 + 2 * quarter() + i % 2;
        if (token >= work.tokens) break;
        float* out = part.out + (u64)work.out_row(token) * part.rows + work.first_row;
        if (row < work.rows) out[row] = totals[i / 2][0][i % 2] * scale;
        if (row + TILE < work.rows) out[row + TILE] = totals[i / 2][1][i % 2] * scale;
    }
}
