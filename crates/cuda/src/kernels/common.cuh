// What several kernels compute. The compiler is told not to contract a product and a sum, so a
// function here rounds alike wherever it is inlined.
#pragma once
#include "hardware.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
// A lane's place in the operands of the matrix instructions.
DEVICE int quad() { return lane() / 4; }
DEVICE int quarter() { return threadIdx.x % 4; }

DEVICE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE float lowest() { return __uint_as_float(0xff800000); }

template <class T>
DEVICE T exchange(T value, int distance) {
    return __shfl_xor_sync(0xffffffff, value, distance);
}

// The sum over each group of LANES neighbours, in all of them.
template <int LANES = 32, class T>
DEVICE T sum_lanes(T value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value += exchange(value, distance);
    return value;
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

DEVICE float inverse_root_mean(float squares, u32 width, float epsilon) {
    return rsqrtf(__fdividef(squares, (float)width) + epsilon);
}

// The factor of an RMS norm, by one warp.
DEVICE float head_norm_factor(const float* x, u32 width, float epsilon) {
    float squares = 0;
#pragma unroll 4
    for (u32 at = lane(); at < width; at += 32) squares = fmaf(x[at], x[at], squares);
    return inverse_root_mean(sum_lanes(squares), width, epsilon);
}

// The same by a whole block, in two steps with a barrier between them.
DEVICE void sum_squares(float (&sums)[WARPS], const float* x, u32 width) {
    float squares = 0;
#pragma unroll 1
    for (u32 start = threadIdx.x; start < width; start += 8 * THREADS) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = start + i * THREADS < width ? x[start + i * THREADS] : 0;
#pragma unroll
        for (int i = 0; i < 8; i++) squares = fmaf(values[i], values[i], squares);
    }
    squares = sum_lanes(squares);
    if (lane() == 0) sums[warp()] = squares;
}

DEVICE float norm_factor(const float (&sums)[WARPS], u32 width, float epsilon) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < WARPS; i++) squares += sums[i];
    return inverse_root_mean(squares, width, epsilon);
}

DEVICE void write_normed(float* __restrict__ out, const float* __restrict__ x,
                         const float* __restrict__ weight, u32 width, float factor) {
#pragma unroll 4
    for (u32 at = threadIdx.x; at < width; at += THREADS) out[at] = x[at] * factor * weight[at];
}

// Where a sequence stands. It is in memory, not among the arguments, so that a graph of launches
// serves every position.
struct alignas(16) Cursor {
    u8* state;
    u32 position;
    // The sequence's place among attention's partial results.
    u32 first_span;
};

// `count` picks from `first` on, for the expert at address `slot`.
struct alignas(16) Job {
    u64 slot;
    u32 first, count;
};
