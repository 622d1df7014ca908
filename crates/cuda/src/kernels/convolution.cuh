// A short convolution of each channel by itself. The state is its last inputs, oldest first.
//
// A thread takes one channel through a run of tokens, as long as the history. Only the first run
// reaches back into that, so its thread also moves the history on.
#pragma once
#include "common.cuh"

// `blockIdx.z` counts calls, each with a cursor and `tokens` rows.
HOST struct Convolution {
    const float *input, *weights, *own_weights;
    float* out;
    const Cursor* cursors;
    u64 state_offset;
    u32 tokens, channels, taps, dilation, groups, unused;
    // So many of the tokens go into the history.
    u32 kept;
    // Without a residual, it ends in SiLU.
    u32 residual, adds;
    float scale;

    DEVICE u32 rows() const { return (taps - 1) * dilation; }
    DEVICE u64 row(u32 token) const { return blockIdx.z * tokens + token; }
    DEVICE float* history(const Cursor& cursor) const { return (float*)(cursor.state + state_offset); }

    // Row `number` of the history followed by the input.
    DEVICE float at(const Cursor& cursor, u32 number, u32 channel) const {
        if (number >= rows()) return input[row(number - rows()) * channels + channel];
        return cursor.position == 0 ? 0 : history(cursor)[number * channels + channel];
    }
};

KERNEL(convolve, THREADS, 4, Convolution) {
    const Cursor cursor = a.cursors[blockIdx.z];
    u32 channel = blockIdx.x * THREADS + threadIdx.x, group = channel * a.groups / a.channels;
    if (channel >= a.channels) return;
#pragma unroll 1
    for (u32 token = blockIdx.y * a.rows(); token < min(a.tokens, (blockIdx.y + 1) * a.rows()); token++) {
        float sum = 0, input = 0, &out = a.out[a.row(token) * a.channels + channel];
#pragma unroll 4
        for (u32 tap = 0; tap < a.taps; tap++) {
            float own = a.groups ? a.own_weights[(a.row(token) * a.groups + group + 1) * a.taps - 1 - tap] : 0;
            input = a.at(cursor, token + tap * a.dilation, channel);
            sum = fmaf(input, a.weights[tap * a.channels + channel] + own, sum);
        }
        out = a.residual ? fmaf(a.scale, sum + input, a.adds ? out : 0) : silu(sum);
    }
    if (blockIdx.y > 0) return;
    // A row is read before it is overwritten.
#pragma unroll 1
    for (u32 row = 0; row < a.rows(); row++) a.history(cursor)[row * a.channels + channel] = a.at(cursor, row + a.kept, channel);
}
