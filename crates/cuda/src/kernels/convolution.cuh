// A dilated convolution of each channel by itself. The state is its last inputs, oldest first.
#pragma once
#include "common.cuh"

HOST struct Convolution {
    const float *input, *weights;
    float* out;
    const Cursor* cursor;
    u64 state_offset;
    u32 tokens, channels, taps, dilation;
    // So many of the tokens go into the history.
    u64 kept;

    DEVICE u32 rows() const { return (taps - 1) * dilation; }
    DEVICE float* history() const { return (float*)(cursor->state + state_offset); }

    // Row `row` of the history followed by the input.
    DEVICE float at(u32 row, u32 channel) const {
        if (row >= rows()) return input[(row - rows()) * channels + channel];
        return cursor->position == 0 ? 0 : history()[row * channels + channel];
    }
};

KERNEL(convolve, THREADS, 4, Convolution) {
    u32 at = blockIdx.x * THREADS + threadIdx.x, token = at / a.channels, channel = at % a.channels;
    if (token >= a.tokens) return;
    float sum = 0;
#pragma unroll 1
    for (u32 tap = 0; tap < a.taps; tap++) sum = fmaf(a.at(token + tap * a.dilation, channel), a.weights[channel * a.taps + tap], sum);
    a.out[at] = silu(sum);
}

// A thread for each channel. A row is read before it is overwritten.
KERNEL(move_history, THREADS, 4, Convolution) {
    u32 channel = blockIdx.x * THREADS + threadIdx.x;
    if (channel >= a.channels) return;
#pragma unroll 1
    for (u32 row = 0; row < a.rows(); row++) a.history()[row * a.channels + channel] = a.at(row + a.kept, channel);
}
