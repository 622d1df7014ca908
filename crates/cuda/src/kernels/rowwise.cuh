// `spillway_ops::Rowwise`: the kinds with a thread for each float, and those that sum over a run.
#pragma once
#include "common.cuh"

HOST enum Kind : u32 { FILL, SCALE, ADD, MULTIPLY, REPEAT, ACTIVATE, COPY, ROTATE, MERGE_STREAMS, ADD_TO_STREAMS, SOFTMAX, NORMALIZE, MATCH_STREAMS, SHORTLIST, CLAMPED_SWIGLU, SUM_STREAMS, GATE, BLEND_PAIR, CLIP };

HOST constexpr int MIXED_STREAMS = 4;

// Rows, or one that serves every token. It repeats along a row that is wider.
HOST struct Operand {
    const float* start;
    u32 stride, width;

    DEVICE const float* row(u32 token) const { return start + (u64)token * stride; }
    DEVICE float at(u32 token, u32 column) const { return row(token)[column % width]; }
};

HOST struct Rowwise {
    float* x;
    Operand first, second;
    // Floats, runs or classes; and how many of them a row of `x` has.
    u32 items, width;
    Kind kind;
    Activation activation;
    // The length of a run, a head or a part that is copied to, or Sinkhorn's iterations.
    u32 run;
    u32 from_column, to_column, columns, centered;
    // The threads that share a run: a warp or a block.
    u32 team;
    float scale, gate_scale, epsilon, value;
};

KERNEL(rowwise, THREADS, 4, Rowwise) {
    u32 at = blockIdx.x * THREADS + threadIdx.x, token = at / a.width, column = at % a.width;
    if (at >= a.items) return;
    float& x = a.x[at];
    switch (a.kind) {
        case FILL: x = a.value; break;
        case SCALE: x *= a.scale; break;
        case ADD: x += a.first.at(token, column); break;
        case MULTIPLY: x *= a.first.at(token, column); break;
        case REPEAT: x = a.first.at(token, column); break;
        case ACTIVATE: x = activate(a.activation, a.scale * x); break;
        case CLAMPED_SWIGLU: x = silu(at_most(x, a.value)) * within(a.first.row(token)[column], a.value); break;
        case SUM_STREAMS: {
            float sum = 0;
#pragma unroll
            for (u32 s = 0; s < MIXED_STREAMS; s++) sum = fmaf(a.second.row(token)[s], a.first.row(token)[s * a.width + column], sum);
            x = sum;
            break;
        }
        case GATE: x *= sigmoid(a.first.at(token, column)); break;
        case BLEND_PAIR: {
            const float* pair = a.first.row(token) + column;
            float gain = fmaf(2.0f, sigmoid(2.0f * a.second.at(token, column)), -1.0f);
            x = fmaf(gain, pair[a.width], 2.0f * sigmoid(-2.0f * x) * pair[0]);
            break;
        }
        case COPY: {
            u32 part = column / a.run, place = column % a.run - a.to_column;
            if (place < a.columns) x = a.first.row(token)[part * (a.first.width / (a.width / a.run)) + a.from_column + place];
            break;
        }
        case ROTATE: {
            // The first of a pair turns both.
            u32 place = column % a.run - (a.run - a.first.width);
            if (place >= a.first.width || place % 2 != 0) break;
            const float* angle = a.first.row(token) + place / 2;
            float cosine = angle[0], sine = angle[a.first.width / 2], first = x, second = a.x[at + 1];
            x = fmaf(first, cosine, -second * sine), a.x[at + 1] = fmaf(first, sine, second * cosine);
            break;
        }
        case MERGE_STREAMS: {
            float sum = 0;
#pragma unroll 4
            for (u32 from = column; from < a.first.width; from += a.width) {
                sum = fmaf(sigmoid(a.second.row(token)[from]), a.first.row(token)[from], sum);
            }
            x = __fdividef(sum, (float)(a.first.width / a.width));
            break;
        }
        default: {
            float weight = a.scale * sigmoid(a.gate_scale * a.second.row(token)[column / a.first.width]);
            x = fmaf(weight, a.first.at(token, column), x);
        }
    }
}

// A thread for each class: see `spillway_ops::shortlist`. Bound by the latency of its loads.
KERNEL(shortlist, THREADS, 4, Rowwise) {
    constexpr int LOADS = 16;
    u32 item = blockIdx.x * THREADS + threadIdx.x;
    if (item >= a.items) return;
    const float *row = a.first.row(item / a.width), most = __uint_as_float(0x7f7fffff);
    float first = -most, second = -most, third = -most;
    u32 at_first = 0, at_second = 0;
#pragma unroll 1
    for (u32 start = item % a.width; start < a.first.width; start += LOADS * a.width) {
        float loaded[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) loaded[i] = start + i * a.width < a.first.width ? row[start + i * a.width] : -most;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            bool is_finite = fabsf(loaded[i]) <= most;
            float x = is_finite ? loaded[i] : -most;
            third = is_finite ? fmaxf(third, fminf(second, x)) : most;
            if (x > second) second = x, at_second = start + i * a.width;
            if (x > first) second = first, at_second = at_first, first = x, at_first = start + i * a.width;
        }
    }
    float* entry = a.x + 5 * item;
    entry[0] = first, entry[1] = second, entry[2] = third, entry[3] = at_first, entry[4] = at_second;
}

// Calls `use(i, term(i))` in order, for this thread's `i` under `count`. A long run is bound by the
// latency of its loads, so several terms are made before any is used.
template <class Term, class Use>
DEVICE void for_terms(u32 team, u32 count, Term term, Use use) {
    constexpr int AHEAD = 8;
    u32 i = threadIdx.x % team;
#pragma unroll 1
    for (; i + (AHEAD - 1) * team < count; i += AHEAD * team) {
        float terms[AHEAD];
#pragma unroll
        for (int k = 0; k < AHEAD; k++) terms[k] = term(i + k * team);
#pragma unroll
        for (int k = 0; k < AHEAD; k++) use(i + k * team, terms[k]);
    }
#pragma unroll 4
    for (; i < count; i += team) use(i, term(i));
}

// Folds `term(i)` for every `i` under `count` by `join`. Each of the team's threads gets the result.
template <class Term, class Join>
DEVICE float fold(u32 team, u32 count, float result, Term term, Join join) {
    __shared__ float parts[WARPS];
    for_terms(team, count, term, [&](u32, float value) { result = join(result, value); });
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) result = join(result, exchange(result, distance));
    if (team == 32) return result;
    __syncthreads();
    if (lane() == 0) parts[warp()] = result;
    __syncthreads();
    result = parts[0];
#pragma unroll
    for (int i = 1; i < WARPS; i++) result = join(result, parts[i]);
    return result;
}

template <class Term>
DEVICE float sum_terms(u32 team, u32 count, Term term) {
    return fold(team, count, 0.0f, term, [](float x, float y) { return x + y; });
}

KERNEL(rowwise_runs, THREADS, 4, Rowwise) {
    u32 item = blockIdx.x * (THREADS / a.team) + threadIdx.x / a.team, member = threadIdx.x % a.team;
    if (item >= a.items) return;
    u32 token = item / a.width, start = item % a.width * a.run;
    const float* from = a.first.row(token) + start;
    if (a.kind == MATCH_STREAMS) {
        const float* queries = a.second.row(token) + start;
        float dot = sum_terms(a.team, a.run, [&](u32 i) { return from[i] * queries[i]; }) * rsqrtf((float)a.run);
        if (member == 0) a.x[item] = dot == 0 ? 0 : copysignf(sqrtf(fabsf(dot) < 1e-6f ? 1e-6f : fabsf(dot)), dot);
        return;
    }
    float* x = a.x + (u64)item * a.run;
    if (a.kind == SOFTMAX) {
        float top = fold(a.team, a.columns, lowest(), [&](u32 i) { return x[i]; }, [](float x, float y) { return fmaxf(x, y); });
        float total = sum_terms(a.team, a.columns, [&](u32 i) { return __expf(x[i] - top); });
#pragma unroll 4
        for (u32 i = member; i < a.run; i += a.team) x[i] = i < a.columns ? __fdividef(__expf(x[i] - top), total) : 0;
        return;
    }
    if (a.kind == CLIP) {
        auto weighed = [&](u32 i) { return x[i] * (a.second.start ? a.second.at(0, start + i) : 1.0f); };
        float length = sqrtf(sum_terms(a.team, a.run, [&](u32 i) { return weighed(i) * weighed(i); }));
        float factor = fminf(__fdividef(a.value, length + 1e-6f), 1.0f) * (a.first.start ? *a.first.row(token) : 1.0f);
#pragma unroll 4
        for (u32 i = member; i < a.run; i += a.team) x[i] = weighed(i) * factor;
        return;
    }
    float mean = a.centered ? __fdividef(sum_terms(a.team, a.run, [&](u32 i) { return from[i]; }), (float)a.run) : 0;
    float squares = sum_terms(a.team, a.run, [&](u32 i) { return (from[i] - mean) * (from[i] - mean); });
    float factor = inverse_root_mean(squares, a.run, a.epsilon);
    auto normed = [&](u32 i) { return (from[i] - mean) * factor; };
    auto store = [&](u32 i, float value) { x[i] = value; };
    if (!a.second.start) return for_terms(a.team, a.run, normed, store);
    for_terms(a.team, a.run, [&](u32 i) { return normed(i) * a.second.at(0, start + i); }, store);
}
