// What several kernels compute. The compiler is told not to contract a product and a sum, so a
// function here rounds alike wherever it is inlined.
#pragma once
#include "hardware.cuh"

// Marks a struct, enum or constant that the launches use too. `build.rs` writes the Rust for it.
// Such a struct has its fields before its first empty line, and no padding.
#define HOST

// A kernel's body has its arguments as `a`.
//
// An eager kernel may read weights before it calls `await_earlier_kernels`, which every block must.
// What another kernel writes is never read through `__ldg` or `__restrict__` from an address that
// is known before that call, because such a load may be moved above it.
#define EAGER_KERNEL(name, threads, blocks, Arguments) KERNEL_AFTER((void)0, name, threads, blocks, Arguments)
#define KERNEL(name, threads, blocks, Arguments) KERNEL_AFTER(await_earlier_kernels(), name, threads, blocks, Arguments)
#define KERNEL_AFTER(first, name, threads, blocks, Arguments)                                   \
    static DEVICE void name##_body(const Arguments& a);                                         \
    ENTRY(name, threads, blocks, Arguments) { admit_later_kernels(), first, name##_body(arguments); } \
    static DEVICE void name##_body(const Arguments& a)

HOST constexpr int THREADS = 256;
HOST constexpr int WARPS = THREADS / 32;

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

// The value that one of the quad's lanes has.
DEVICE u32 from_quarter(u32 value, u32 quarter) { return __shfl_sync(0xffffffff, value, quarter, 4); }

// The sum over each group of LANES neighbours, in all of them.
template <int LANES = 32, class T>
DEVICE T sum_lanes(T value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value += exchange(value, distance);
    return value;
}

// The highest of a warp's values, in all of its lanes.
DEVICE float max_lanes(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value = fmaxf(value, exchange(value, distance));
    return value;
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }
// GELU is `x` times the sigmoid of this.
DEVICE float gelu_argument(float x) { return 1.5957692f * fmaf(0.044715f * x * x, x, x); }

// Unlike `fminf`, these keep a NaN.
DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
DEVICE float within(float x, float limit) { return fabsf(x) > limit ? copysignf(limit, x) : x; }

HOST enum Activation : u32 { SIGMOID, SILU, GELU };

DEVICE float activate(Activation activation, float x) {
    return activation == GELU ? x * sigmoid(gelu_argument(x)) : sigmoid(x) * (activation == SILU ? x : 1.0f);
}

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

DEVICE void write_normed(float* out, const float* x, const float* weight, u32 width, float factor) {
#pragma unroll 1
    for (u32 start = threadIdx.x; start < width; start += 8 * THREADS) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            u32 at = min(start + i * THREADS, width - 1);
            values[i] = x[at] * factor * weight[at];
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (start + i * THREADS < width) out[start + i * THREADS] = values[i];
        }
    }
}

// Where a sequence stands. It is in memory, not among the arguments, so that a graph of launches
// serves every position.
HOST struct alignas(16) Cursor {
    u8* state;
    u32 position;
    // The sequence's place among attention's partial results.
    u32 first_span;
};

// `count` picks from `first` on, for the expert at address `slot`.
HOST struct alignas(16) Job {
    u64 slot;
    u32 first, count;
};
