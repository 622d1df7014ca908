// What crosses the bus for the CPU's share of a layer, and the pacing of that bus for benchmarks.
#pragma once
#include "elementwise.cuh"

HOST struct ToCpu {
    // Into the host's memory.
    Quantize input;
    // A word there for each token, which gets the stamp once its row has arrived.
    volatile u32* stamps;
    u64 stamp;
};

// A block for each token.
KERNEL(to_cpu, THREADS, 4, ToCpu) {
#pragma unroll 1
    for (u32 segment = warp(); segment * SEGMENT < a.input.input.columns; segment += WARPS) a.input.round(blockIdx.x, segment, 1.0f);
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) a.stamps[blockIdx.x] = a.stamp;
}

HOST struct FromCpu {
    // In the host's memory: rows of `pairs` pairs of floats, and the pick that each belongs to.
    const volatile u64* rows;
    const volatile u32* picks;
    u64* outputs;
    u64 pairs;
};

// A block for each row. A thread has four reads on the bus at once.
KERNEL(from_cpu, THREADS, 4, FromCpu) {
    u32 pairs = a.pairs, pick = a.picks[blockIdx.x];
#pragma unroll 1
    for (u32 first = threadIdx.x; first < pairs; first += 4 * THREADS) {
        u64 loaded[4];
#pragma unroll
        for (int i = 0; i < 4; i++) loaded[i] = a.rows[blockIdx.x * a.pairs + min(first + i * THREADS, pairs - 1)];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (first + i * THREADS < pairs) a.outputs[pick * a.pairs + first + i * THREADS] = loaded[i];
        }
    }
}

// Before a copy, it moves the deadline on by the copy's time. After it, with no time, it waits.
HOST struct Pace {
    volatile u64* deadline;
    u64 nanoseconds;
};

KERNEL(pace, 32, 1, Pace) {
    // From one of these kernels to the next, which a slow bus would not lose.
    constexpr u64 GAP_NANOSECONDS = 5000;
    if (threadIdx.x > 0) return;
    u64 now = clock_nanoseconds(), deadline = *a.deadline;
    if (a.nanoseconds > 0) *a.deadline = max(deadline, now - GAP_NANOSECONDS) + a.nanoseconds;
    while (a.nanoseconds == 0 && now < deadline) now = clock_nanoseconds();
}
