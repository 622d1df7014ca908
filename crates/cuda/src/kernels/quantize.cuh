// The input of a product: which rows it has, and their form as signed bytes.
#pragma once
#include "portable.cuh"

// A run shares one scale. A segment is the unit of work, and the largest block of any encoding.
HOST constexpr int RUN = 32;
HOST constexpr int RUNS = 8;
HOST constexpr int SEGMENT = RUN * RUNS;

struct alignas(16) Segment {
    uint2 quants[SEGMENT / 8];
    // Each run's scale, and its sum of quants times that scale.
    float2 factors[RUNS];
};

// The rows of the output that a launch computes: those of some jobs, or else the first `job_rows`.
HOST struct Selection {
    const Job* jobs;
    // The picks, sorted by expert. Without it a job counts the picks themselves.
    const u32* order;
    // The most rows in a job.
    u32 job_rows;
    // Output row `r` reads input row `r / divisor`.
    u32 divisor;

    DEVICE Job job(u32 index) const { return jobs ? jobs[index] : Job{0, index, job_rows}; }
    DEVICE u32 row(u32 index) const { return order ? order[index] : index; }
};

// `x`, or `silu(x) * up`, or the RMS norm of `x`, which is also written to `normed`.
HOST struct Input {
    const float *x, *up, *norm;
    float* normed;
    float epsilon;
    u32 columns;
};

DEVICE void load_eight(float (&values)[8], const float* from) {
    if ((u64)from % 16 == 0) {
        float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
        values[0] = a.x, values[1] = a.y, values[2] = a.z, values[3] = a.w;
        values[4] = b.x, values[5] = b.y, values[6] = b.z, values[7] = b.w;
    } else {
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = from[i];
    }
}

// This lane's eight inputs of a segment; zeros past the end of the row.
DEVICE void load_input(float (&values)[8], const Input& input, u32 row, u32 segment, float factor) {
    u32 column = segment * SEGMENT + 8 * lane();
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = 0;
    if (column >= input.columns) return;
    u64 at = (u64)row * input.columns + column;
    load_eight(values, input.x + at);
    if (!input.up && !input.norm) return;
    float others[8];
    load_eight(others, input.up ? input.up + at : input.norm + column);
    if (input.up) {
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = values[i] * portable_sigmoid(values[i]) * others[i];
    } else {
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = values[i] * factor * others[i];
    }
}

// Rounds a warp's segment to bytes from -127 to 127.
DEVICE void quantize_segment(uint2* quants, float2* factors, const float (&values)[8]) {
    // Compared as integers, a NaN is the largest, and so reaches the result through the scale.
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) bits = max(bits, __float_as_uint(values[i]) & 0x7fffffffu);
    bits = max(bits, exchange(bits, 1));
    float largest = __uint_as_float(max(bits, exchange(bits, 2))), scale = largest * (1.0f / 127);
    // Any smaller, and the inverse could overflow.
    float inverse = largest > 1e-30f ? reciprocal(scale) : 0.0f;
    u32 words[2] = {0, 0};
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int quant = __float2int_rn(values[i] * inverse);
        words[i / 4] |= (u32)(quant & 255) << i % 4 * 8;
        sum += quant;
    }
    sum = sum_lanes<4>(sum);
    quants[lane()] = make_uint2(words[0], words[1]);
    if (quarter() == 0) factors[quad()] = make_float2(scale, scale * (float)sum);
}
