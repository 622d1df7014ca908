// Residual streams under Sinkhorn mixing. A token's weights are `read[s]`, `write[s]` and `mix[s][d]`.
#pragma once
#include "rowwise.cuh"

// A thread for each token, with the matrix in registers. Bound by the chain of its divisions.
// `first` has the scales, and `second` the biases.
KERNEL(weigh_streams, THREADS, 4, Rowwise) {
    constexpr int N = MIXED_STREAMS;
    u32 token = blockIdx.x * THREADS + threadIdx.x;
    if (token >= a.items) return;
    float *x = a.x + (u64)token * a.width, mix[N][N];
    auto z = [&](int part, int at) { return fmaf(a.first.start[part], x[at], a.second.start[at]); };
#pragma unroll 1
    for (int s = 0; s < N; s++) x[s] = sigmoid(z(0, s)) + a.epsilon;
    if (a.width == N) return;
#pragma unroll
    for (int s = 0; s < N; s++) {
        float top = lowest(), sum = 0;
#pragma unroll
        for (int d = 0; d < N; d++) mix[s][d] = z(2, (2 + s) * N + d), top = fmaxf(top, mix[s][d]);
#pragma unroll
        for (int d = 0; d < N; d++) sum += mix[s][d] = __expf(mix[s][d] - top);
#pragma unroll
        for (int d = 0; d < N; d++) mix[s][d] = __fdividef(mix[s][d], sum) + a.epsilon;
    }
    // Each turn normalizes the columns and transposes, so an odd number leaves the transpose.
#pragma unroll 1
    for (u32 turn = 1; turn < 2 * a.run; turn++) {
        float turned[N][N];
#pragma unroll
        for (int d = 0; d < N; d++) {
            float factor = __fdividef(1.0f, (mix[0][d] + mix[1][d]) + (mix[2][d] + mix[3][d]) + a.epsilon);
#pragma unroll
            for (int s = 0; s < N; s++) turned[d][s] = mix[s][d] * factor;
        }
#pragma unroll
        for (int at = 0; at < N * N; at++) mix[at / N][at % N] = turned[at / N][at % N];
    }
#pragma unroll 1
    for (int s = N; s < 2 * N; s++) x[s] = 2 * sigmoid(z(1, s));
#pragma unroll
    for (int at = 0; at < N * N; at++) x[2 * N + at] = mix[at % N][at / N];
}

// A thread for each column of a token's streams, which are `width` wide.
KERNEL(mix_streams, THREADS, 4, Rowwise) {
    constexpr int N = MIXED_STREAMS;
    u32 at = blockIdx.x * THREADS + threadIdx.x, token = at / a.width, column = at % a.width;
    if (at >= a.items) return;
    const float* weights = a.second.row(token);
    float *x = a.x + (u64)token * N * a.width + column, from = a.first.row(token)[column], mixed[N];
#pragma unroll
    for (int d = 0; d < N; d++) {
        mixed[d] = weights[N + d] * from;
#pragma unroll
        for (int s = 0; s < N; s++) mixed[d] = fmaf(weights[(2 + s) * N + d], x[s * a.width], mixed[d]);
    }
#pragma unroll
    for (int d = 0; d < N; d++) x[d * a.width] = mixed[d];
}
