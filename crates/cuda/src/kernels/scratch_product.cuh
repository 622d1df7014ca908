// The product of two sets of rows in `f32`, bound by its arithmetic. A block has 128 tokens and 64
// outputs, and a thread 8 and 4. Each result is one chain over the columns, whatever the tile.
#pragma once
#include "common.cuh"

HOST constexpr int PRODUCT_TOKENS = 128;
HOST constexpr int PRODUCT_OUTPUTS = 64;
constexpr int PRODUCT_COLUMNS = 16;

HOST struct ScratchProduct {
    float* out;
    const float *x, *weights;
    u32 tokens, outputs, columns, output_blocks;
};

KERNEL(scratch_product, THREADS, 2, ScratchProduct) {
    // [column][row], in three groups of 64 rows: two of tokens, and the weights.
    __shared__ float4 staged[3][PRODUCT_COLUMNS][64 / 4 + 1];
    u32 first_token = blockIdx.x / a.output_blocks * PRODUCT_TOKENS, first_output = blockIdx.x % a.output_blocks * PRODUCT_OUTPUTS;
    u32 copied = threadIdx.x / 4, down = threadIdx.x / 16, across = threadIdx.x % 16;
    const float* sources[3] = {a.x + (u64)min(first_token + copied, a.tokens - 1) * a.columns,
                               a.x + (u64)min(first_token + 64 + copied, a.tokens - 1) * a.columns,
                               a.weights + (u64)min(first_output + copied, a.outputs - 1) * a.columns};
    float4 next[3];
#pragma unroll
    for (int i = 0; i < 3; i++) next[i] = ((const float4*)sources[i])[quarter()];
    float sums[8][4] = {};
#pragma unroll 1
    for (u32 end = PRODUCT_COLUMNS; end <= a.columns; end += PRODUCT_COLUMNS) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 3; i++) {
            float four[4] = {next[i].x, next[i].y, next[i].z, next[i].w};
#pragma unroll
            for (int j = 0; j < 4; j++) ((float*)staged[i][4 * quarter() + j])[copied] = four[j];
            if (end < a.columns) next[i] = ((const float4*)(sources[i] + end))[quarter()];
        }
        __syncthreads();
#pragma unroll 8
        for (int column = 0; column < PRODUCT_COLUMNS; column++) {
            float4 upper = staged[0][column][down], lower = staged[1][column][down], own = staged[2][column][across];
            float x[8] = {upper.x, upper.y, upper.z, upper.w, lower.x, lower.y, lower.z, lower.w};
            float weights[4] = {own.x, own.y, own.z, own.w};
#pragma unroll
            for (int i = 0; i < 32; i++) sums[i / 4][i % 4] = fmaf(x[i / 4], weights[i % 4], sums[i / 4][i % 4]);
        }
    }
#pragma unroll
    for (int i = 0; i < 32; i++) {
        u32 token = first_token + i / 16 * 64 + 4 * down + i / 4 % 4, output = first_output + 4 * across + i % 4;
        if (token < a.tokens && output < a.outputs) a.out[(u64)token * a.outputs + output] = sums[i / 4][i % 4];
    }
}
