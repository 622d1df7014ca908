// Attention over a token's own streams: see `Rowwise::AttendStreams`. It is bound by the latency of
// its loads, so a thread loads several streams and columns before it uses any.
#pragma once
#include "common.cuh"

HOST struct Depth {
    float* out;
    const float *streams, *last, *query;
    u32 out_stride, streams_stride, width, chosen;
};

// A block for each token.
KERNEL(attend_streams, THREADS, 2, Depth) {
    constexpr int STREAMS = 6, COLUMNS = 5;
    __shared__ const float* seen[32];
    __shared__ float parts[2][WARPS][32], shares[32];
    u32 chosen = a.chosen | (u32)(a.last != nullptr) << 31, count = __popc(chosen);
    if (warp() == 0 && chosen >> lane() & 1) {
        const float* own = a.streams + (u64)blockIdx.x * a.streams_stride + lane() * a.width;
        seen[__popc(chosen & ((1u << lane()) - 1))] = lane() == 31 ? a.last + (u64)blockIdx.x * a.width : own;
    }
    __syncthreads();
    // Zero beyond the last stream or column.
    auto load = [&](float (&x)[STREAMS][COLUMNS], u32 first, u32 start) {
#pragma unroll
        for (int s = 0; s < STREAMS; s++) {
            const float* stream = seen[min(first + s, count - 1)];
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) x[s][i] = first + s < count && start + i * THREADS < a.width ? stream[start + i * THREADS] : 0;
        }
    };
#pragma unroll 1
    for (u32 first = 0; first < count; first += STREAMS) {
        float squares[STREAMS] = {}, dots[STREAMS] = {};
#pragma unroll 1
        for (u32 start = threadIdx.x; start < a.width; start += COLUMNS * THREADS) {
            float x[STREAMS][COLUMNS], query[COLUMNS];
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) query[i] = a.query[min(start + i * THREADS, a.width - 1)];
            load(x, first, start);
#pragma unroll
            for (int s = 0; s < STREAMS; s++) {
#pragma unroll
                for (int i = 0; i < COLUMNS; i++) squares[s] = fmaf(x[s][i], x[s][i], squares[s]), dots[s] = fmaf(x[s][i], query[i], dots[s]);
            }
        }
#pragma unroll
        for (int s = 0; s < STREAMS; s++) squares[s] = sum_lanes(squares[s]), dots[s] = sum_lanes(dots[s]);
#pragma unroll
        for (int s = 0; s < STREAMS; s++) {
            if (lane() == 0 && first + s < count) parts[0][warp()][first + s] = squares[s], parts[1][warp()][first + s] = dots[s];
        }
    }
    __syncthreads();
    // A lane for each stream.
    if (warp() == 0) {
        float squares = 0, dot = 0;
#pragma unroll
        for (int part = 0; part < WARPS; part++) squares += parts[0][part][min((u32)lane(), count - 1)], dot += parts[1][part][min((u32)lane(), count - 1)];
        float factor = inverse_root_mean(squares, a.width, 1e-6f), score = dot * factor * rsqrtf((float)a.width), top = score;
        top = max_lanes(top);
        float odds = lane() < count ? __expf(score - top) : 0;
        shares[lane()] = factor * __fdividef(odds, sum_lanes(odds));
    }
    __syncthreads();
#pragma unroll 1
    for (u32 start = threadIdx.x; start < a.width; start += COLUMNS * THREADS) {
        float sums[COLUMNS] = {};
#pragma unroll 1
        for (u32 first = 0; first < count; first += STREAMS) {
            float x[STREAMS][COLUMNS];
            load(x, first, start);
#pragma unroll
            for (int s = 0; s < STREAMS; s++) {
#pragma unroll
                for (int i = 0; i < COLUMNS; i++) sums[i] = fmaf(shares[min(first + s, count - 1)], x[s][i], sums[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            if (start + i * THREADS < a.width) a.out[(u64)blockIdx.x * a.out_stride + start + i * THREADS] = sums[i];
        }
    }
}
