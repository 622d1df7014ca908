// Attention over a token's own streams: see `Rowwise::AttendStreams`. It is bound by the latency of
// its loads, so each warp scores a stream.
#pragma once
#include "common.cuh"

HOST struct Depth {
    float* out;
    const float *streams, *last, *query;
    u32 out_stride, streams_stride, width, chosen;
};

// A block for each token.
KERNEL(attend_streams, THREADS, 4, Depth) {
    __shared__ const float* seen[32];
    __shared__ float factors[32], scores[32];
    u32 count = 0;
#pragma unroll 1
    for (u32 stream = 0; a.chosen >> stream; stream++) {
        if (!(a.chosen >> stream & 1)) continue;
        if (threadIdx.x == 0) seen[count] = a.streams + (u64)blockIdx.x * a.streams_stride + stream * a.width;
        count++;
    }
    if (a.last && threadIdx.x == 0) seen[count] = a.last + (u64)blockIdx.x * a.width;
    count += a.last != nullptr;
    __syncthreads();
#pragma unroll 1
    for (u32 number = warp(); number < count; number += WARPS) {
        const float* x = seen[number];
        float squares = 0, dot = 0;
#pragma unroll 8
        for (u32 at = lane(); at < a.width; at += 32) squares = fmaf(x[at], x[at], squares), dot = fmaf(x[at], a.query[at], dot);
        float factor = inverse_root_mean(sum_lanes(squares), a.width, 1e-6f), score = sum_lanes(dot) * factor * rsqrtf((float)a.width);
        if (lane() == 0) factors[number] = factor, scores[number] = score;
    }
    __syncthreads();
    float score = lane() < count ? scores[lane()] : lowest(), top = score;
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) top = fmaxf(top, exchange(top, distance));
    float odds = lane() < count ? __expf(score - top) : 0, share = __fdividef(odds, sum_lanes(odds));
    if (threadIdx.x < count) factors[lane()] *= share;
    __syncthreads();
#pragma unroll 1
    for (u32 start = threadIdx.x; start < a.width; start += 8 * THREADS) {
        float sums[8] = {};
#pragma unroll 2
        for (u32 number = 0; number < count; number++) {
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i] = fmaf(factors[number], seen[number][min(start + i * THREADS, a.width - 1)], sums[i]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (start + i * THREADS < a.width) a.out[(u64)blockIdx.x * a.out_stride + start + i * THREADS] = sums[i];
        }
    }
}
