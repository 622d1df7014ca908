// The gated delta rule, token by token in prefill too. The state is the convolution's last inputs,
// oldest first, and then [head][value][key]. Each value's row evolves on its own: eight lanes keep
// one in registers through all the tokens of a call.
#pragma once
#include "common.cuh"

constexpr int MOST_TAPS = 8;
// A block's rows of the state, and also the tokens that it stages at a time.
HOST constexpr int STRIP = 16;
HOST constexpr int CONVOLVED_TOKENS = 8;
// Up to so many tokens, which a token and its drafts are, each block convolves for itself.
HOST constexpr int OWN_TOKENS = 5;

// `blockIdx.z` counts calls, each with a cursor and `tokens` rows.
HOST struct Delta {
    const float *mixed, *gate, *alpha, *beta, *convolution, *decay_rate, *decay_bias, *norm;
    // Room for the convolution's output, which a call of a few tokens does without.
    float* convolved;
    float* out;
    const Cursor* cursors;
    u64 state_offset;
    u32 tokens, key_heads, value_heads, key_width, value_width, taps, channels;
    u16 tiled, activation;
    float epsilon;
    u32 norm_blocks;
    // So many of the tokens go into the state.
    u32 kept;
    float decay_floor;

    DEVICE u64 row(u32 token) const { return blockIdx.z * tokens + token; }
    DEVICE float* history(const Cursor& cursor) const { return (float*)(cursor.state + state_offset); }

    // Row `step` of the history followed by the call's inputs; zero beyond those.
    DEVICE float input(const Cursor& cursor, u32 step, u32 channel) const {
        bool before = step < taps - 1;
        const float* from = before ? history(cursor) + step * channels : mixed + row(step - (taps - 1)) * channels;
        return step >= taps - 1 + tokens || (before && cursor.position == 0) ? 0 : from[channel];
    }
};

// One channel's convolution for COUNT tokens. All its loads are in flight together.
template <int COUNT>
struct Taps {
    float inputs[MOST_TAPS - 1 + COUNT], weights[MOST_TAPS];

    DEVICE void load(const Delta& a, const Cursor& cursor, u32 first, u32 channel) {
#pragma unroll
        for (u32 step = 0; step < MOST_TAPS - 1 + COUNT; step++) {
            inputs[step] = step < a.taps - 1 + COUNT ? a.input(cursor, first + step, channel) : 0;
        }
#pragma unroll
        for (u32 tap = 0; tap < MOST_TAPS; tap++) weights[tap] = tap < a.taps ? __ldg(a.convolution + channel * a.taps + tap) : 0;
    }

    // Token `i` goes to `out[i * stride]`.
    DEVICE void store(const Delta& a, u32 tokens, float* out, u32 stride) const {
#pragma unroll
        for (u32 token = 0; token < COUNT; token++) {
            if (token >= tokens) break;
            float sum = 0;
#pragma unroll
            for (u32 tap = 0; tap < MOST_TAPS; tap++) sum = fmaf(tap < a.taps ? inputs[token + tap] : 0, weights[tap], sum);
            out[token * stride] = silu(sum);
        }
    }
};

KERNEL(convolve_delta, THREADS, 4, Delta) {
    u32 channel = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * CONVOLVED_TOKENS;
    if (channel >= a.channels) return;
    Taps<CONVOLVED_TOKENS> taps;
    taps.load(a, a.cursors[0], first, channel);
    taps.store(a, a.tokens - first, a.convolved + (u64)first * a.channels + channel, a.channels);
}

// An eighth of a vector of up to 32 * CHUNKS floats, padded with zeros.
template <int CHUNKS>
struct Eighth {
    float4 chunks[CHUNKS];

    static DEVICE u32 place(int chunk) { return 32 * chunk + threadIdx.x % 8 * 4; }

    DEVICE void load(const float* from, u32 width = 32 * CHUNKS) {
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            chunks[i] = make_float4(0, 0, 0, 0);
            if (width == 32 * CHUNKS || place(i) < width) chunks[i] = *(const float4*)(from + place(i));
        }
    }

    DEVICE void store(float* to, u32 width = 32 * CHUNKS) const {
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            if (width == 32 * CHUNKS || place(i) < width) *(float4*)(to + place(i)) = chunks[i];
        }
    }

    DEVICE void scale(float factor) {
#pragma unroll
        for (float4& a : chunks) a = make_float4(a.x * factor, a.y * factor, a.z * factor, a.w * factor);
    }

    DEVICE void scale(const Eighth& factors) {
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            float4 a = chunks[i], b = factors.chunks[i];
            chunks[i] = make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w);
        }
    }

    static DEVICE float4 multiply_add(float4 a, float4 b, float4 c) {
        return make_float4(fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w));
    }

    DEVICE void add(const Eighth& other, float factor) {
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) chunks[i] = multiply_add(other.chunks[i], make_float4(factor, factor, factor, factor), chunks[i]);
    }

    DEVICE float dot(const Eighth& other) const {
        float4 sums = make_float4(0, 0, 0, 0);
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) sums = multiply_add(chunks[i], other.chunks[i], sums);
        return sum_lanes<8>((sums.x + sums.y) + (sums.z + sums.w));
    }
};

// Block `x` has strip `x` of value head `y`. It leaves the outputs for `finish_delta` to norm.
template <int CHUNKS, bool BY_CHANNEL>
DEVICE void recur(const Delta& a) {
    constexpr int WIDTH = 32 * CHUNKS, OWN_FLOATS = 2 * WIDTH + STRIP;
    __shared__ float4 queries[STRIP][WIDTH / 4], keys[STRIP][WIDTH / 4], own[OWN_TOKENS * OWN_FLOATS / 4];
    __shared__ float values[STRIP][STRIP], decays[STRIP], strengths[STRIP];
    __shared__ float4 channel_decays[BY_CHANNEL ? STRIP : 1][WIDTH / 4];
    const Cursor cursor = a.cursors[blockIdx.z];
    u32 head = blockIdx.y, member = threadIdx.x / 8, width = a.key_width;
    u32 key_head = a.tiled ? head % a.key_heads : head / (a.value_heads / a.key_heads);
    u32 first_value = head * a.value_width + blockIdx.x * STRIP;
    u32 starts[3] = {key_head * width, (a.key_heads + key_head) * width, 2 * a.key_heads * width + first_value};
    float* stored = a.history(cursor) + (a.taps - 1) * a.channels + (first_value + member) * width;
    Eighth<CHUNKS> state, query, key;
    state.load(stored, cursor.position == 0 ? 0 : width);
    float rate = a.decay_rate[head], bias = a.decay_bias[head];

    const float* source = a.convolved;
    u32 stride = a.channels;
    if (a.tokens <= OWN_TOKENS) {
#pragma unroll 1
        for (u32 at = threadIdx.x; at < WIDTH; at += 8 * STRIP) {
            Taps<OWN_TOKENS> query, key, value;
            query.load(a, cursor, 0, starts[0] + min(at, width - 1));
            key.load(a, cursor, 0, starts[1] + min(at, width - 1));
            value.load(a, cursor, 0, starts[2] + at % STRIP);
            query.store(a, a.tokens, (float*)own + at, OWN_FLOATS);
            key.store(a, a.tokens, (float*)own + WIDTH + at, OWN_FLOATS);
            if (at < STRIP) value.store(a, a.tokens, (float*)own + 2 * WIDTH + at, OWN_FLOATS);
        }
        source = (const float*)own, stride = OWN_FLOATS, starts[0] = 0, starts[1] = WIDTH, starts[2] = 2 * WIDTH;
    }

#pragma unroll 1
    for (u32 first = 0; first < a.tokens; first += STRIP) {
        u32 token = min(first + member, a.tokens - 1);
        const float* row = source + (u64)token * stride;
        float step = a.alpha[a.row(token) * a.value_heads + head] + bias;
        float beta = a.beta[a.row(token) * a.value_heads + head];
        __syncthreads();
        query.load(row + starts[0], width), key.load(row + starts[1], width);
        float2 pair = ((const float2*)(row + starts[2]))[threadIdx.x % 8];
        query.scale(rsqrtf(query.dot(query) + 1e-6f) * rsqrtf((float)width));
        key.scale(rsqrtf(key.dot(key) + 1e-6f));
        query.store((float*)queries[member]), key.store((float*)keys[member]);
        values[member][threadIdx.x % 8 * 2] = pair.x, values[member][threadIdx.x % 8 * 2 + 1] = pair.y;
        if (threadIdx.x % 8 == 0) {
            if (!BY_CHANNEL) decays[member] = expf(rate * softplus(step));
            strengths[member] = sigmoid(beta);
        }
        if (BY_CHANNEL) {
            const float *alpha = a.alpha + (a.row(token) * a.value_heads + head) * width, *biases = a.decay_bias + head * width;
#pragma unroll 8
            for (u32 at = threadIdx.x % 8; at < WIDTH; at += 8) {
                u32 element = min(at, width - 1);
                ((float*)channel_decays[member])[at] = expf(a.decay_floor * sigmoid(-rate * (alpha[element] + biases[element])));
            }
        }
        __syncthreads();
        float* out = a.out + a.row(first) * a.value_heads * a.value_width + first_value + member;
#pragma unroll 2
        for (u32 i = 0; i < min((u32)STRIP, a.tokens - first); i++) {
            key.load((const float*)keys[i]), query.load((const float*)queries[i]);
            if (BY_CHANNEL) {
                Eighth<CHUNKS> factors;
                factors.load((const float*)channel_decays[i]), state.scale(factors);
            } else {
                state.scale(decays[i]);
            }
            state.add(key, (values[i][member] - state.dot(key)) * strengths[i]);
            float recalled = state.dot(query);
            if (threadIdx.x % 8 == 0) out[i * a.value_heads * a.value_width] = recalled;
            if (first + i + 1 == a.kept) state.store(stored, width);
        }
    }
}

KERNEL(recur_128, 8 * STRIP, 4, Delta) { recur<4, false>(a); }
KERNEL(recur_256, 8 * STRIP, 2, Delta) { recur<8, false>(a); }
KERNEL(recur_by_channel, 8 * STRIP, 4, Delta) { recur<4, true>(a); }

// A warp norms and gates each head of each token. The blocks after those move the history on,
// which nothing reads any more.
KERNEL(finish_delta, THREADS, 4, Delta) {
    if (blockIdx.x >= a.norm_blocks) {
        const Cursor cursor = a.cursors[blockIdx.z];
        u32 channel = (blockIdx.x - a.norm_blocks) * THREADS + threadIdx.x;
        if (channel >= a.channels) return;
        float inputs[MOST_TAPS];
#pragma unroll
        for (u32 tap = 1; tap < MOST_TAPS; tap++) inputs[tap] = tap < a.taps ? a.input(cursor, a.kept - 1 + tap, channel) : 0;
#pragma unroll
        for (u32 tap = 1; tap < MOST_TAPS; tap++) {
            if (tap < a.taps) a.history(cursor)[(tap - 1) * a.channels + channel] = inputs[tap];
        }
        return;
    }
    u32 item = blockIdx.x * WARPS + warp();
    if (item >= a.tokens * a.value_heads) return;
    u64 start = (a.row(0) * a.value_heads + item) * a.value_width;
    float values[8], gates[8], squares = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        u32 at = 32 * i + lane();
        values[i] = gates[i] = 0;
        if (at < a.value_width) values[i] = a.out[start + at], gates[i] = a.norm[at] * activate((Activation)a.activation, a.gate[start + at]);
    }
#pragma unroll
    for (float value : values) squares = fmaf(value, value, squares);
    float factor = inverse_root_mean(sum_lanes(squares), a.value_width, a.epsilon);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if (32 * i + lane() < a.value_width) a.out[start + 32 * i + lane()] = values[i] * factor * gates[i];
    }
}
