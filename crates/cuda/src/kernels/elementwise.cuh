// The operations on single floats and single rows, and copies.
#pragma once
#include "quantize.cuh"

HOST enum Change : u32 { ADD_SCALED, SWIGLU, ADD_GATED };

HOST struct Elementwise {
    float* x;
    const float *y, *gate;
    u32 floats, width;
    Change change;
    float scale;
};

DEVICE void change_floats(const Elementwise& a, u32 block) {
    u32 at = block * THREADS + threadIdx.x;
    if (at >= a.floats) return;
    float scale = a.change == ADD_GATED ? sigmoid(a.gate[at / a.width]) : a.scale;
    a.x[at] = a.change == SWIGLU ? silu(a.x[at]) * a.y[at] : fmaf(scale, a.y[at], a.x[at]);
}

KERNEL(elementwise, THREADS, 4, Elementwise) { change_floats(a, blockIdx.x); }

HOST struct Quantize {
    Selection selection;
    Input input;
    Segment* out;

    // By one warp.
    DEVICE void round(u32 row, u32 segment, float factor) const {
        float values[8];
        load_input(values, input, row, segment, factor);
        Segment& to = out[(u64)row * divide_up(input.columns, SEGMENT) + segment];
        quantize_segment(to.quants, to.factors, values);
    }

    // A warp for each segment of each row of a job.
    DEVICE void round_job(u32 index, u32 block) const {
        u32 segments = divide_up(input.columns, SEGMENT), item = block * WARPS + warp();
        Job job = selection.job(index);
        if (item / segments < job.count) round(selection.row(job.first + item / segments), item % segments, 1.0f);
    }
};

KERNEL(quantize, THREADS, 4, Quantize) { a.round_job(blockIdx.y, blockIdx.x); }

// A block for each row. With an `out`, it also quantizes what it has normed.
KERNEL(rms_norm, THREADS, 4, Quantize) {
    __shared__ float sums[WARPS];
    const Input& input = a.input;
    u64 start = (u64)blockIdx.x * input.columns;
    sum_squares(sums, input.x + start, input.columns);
    __syncthreads();
    float factor = norm_factor(sums, input.columns, input.epsilon);
    write_normed(input.normed + start, input.x + start, input.norm, input.columns, factor);
#pragma unroll 1
    for (u32 segment = warp(); a.out && segment * SEGMENT < input.columns; segment += WARPS) {
        a.round(blockIdx.x, segment, factor);
    }
}

// Rows of words, to or from the host's memory. Unlike the copy engine's work it can be part of a
// graph of kernels, and does not wait behind experts.
HOST struct Transfer {
    u32* to;
    const u32* from;
    u32 words, row_words, to_stride, from_stride;
};

KERNEL(copy, THREADS, 4, Transfer) {
    u32 at = blockIdx.x * THREADS + threadIdx.x, column = at % a.row_words;
    u64 row = at / a.row_words;
    if (at < a.words) a.to[row * a.to_stride + column] = ((const volatile u32*)a.from)[row * a.from_stride + column];
}
