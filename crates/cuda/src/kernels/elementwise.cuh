// The operations on single floats and single rows, and copies.
#pragma once
#include "quantize.cuh"

enum Operation : u32 { ADD_SCALED, SWIGLU, ADD_GATED };

struct Elementwise {
    float* x;
    const float *y, *gate;
    u32 floats, width;
    Operation operation;
    float scale;
};

DEVICE void change_floats(const Elementwise& a, u32 block) {
    u32 at = block * THREADS + threadIdx.x;
    if (at >= a.floats) return;
    float scale = a.operation == ADD_GATED ? sigmoid(a.gate[at / a.width]) : a.scale;
    a.x[at] = a.operation == SWIGLU ? silu(a.x[at]) * a.y[at] : fmaf(scale, a.y[at], a.x[at]);
}

KERNEL(elementwise, THREADS, 4, Elementwise) { change_floats(arguments, blockIdx.x); }

// A block for each row.
KERNEL(rms_norm, THREADS, 4, Input) {
    __shared__ float sums[WARPS];
    const Input& a = arguments;
    u64 start = (u64)blockIdx.x * a.columns;
    sum_squares(sums, a.x + start, a.columns);
    __syncthreads();
    write_normed(a.normed + start, a.x + start, a.norm, a.columns, norm_factor(sums, a.columns, a.epsilon));
}

struct Quantize {
    Selection selection;
    Input input;
    Segment* out;
};

// A warp for each segment of each row of job `blockIdx.y`.
KERNEL(quantize, THREADS, 4, Quantize) {
    const Quantize& a = arguments;
    u32 segments = divide_up(a.input.columns, SEGMENT), item = blockIdx.x * WARPS + warp();
    Job job = a.selection.job(blockIdx.y);
    if (item / segments >= job.count) return;
    u32 row = a.selection.row(job.first + item / segments), segment = item % segments;
    float values[8];
    load_input(values, a.input, row, segment, 1.0f);
    Segment& out = a.out[(u64)row * segments + segment];
    quantize_segment(out.quants, out.factors, values);
}

// Rows of words, to or from the host's memory. Unlike the copy engine's work it can be part of a
// graph of kernels, and does not wait behind experts.
struct Copy {
    u32* to;
    const u32* from;
    u32 words, row_words, to_stride, from_stride;
};

KERNEL(copy, THREADS, 4, Copy) {
    const Copy& a = arguments;
    u32 at = blockIdx.x * THREADS + threadIdx.x, column = at % a.row_words;
    u64 row = at / a.row_words;
    if (at < a.words) a.to[row * a.to_stride + column] = ((const volatile u32*)a.from)[row * a.from_stride + column];
}
