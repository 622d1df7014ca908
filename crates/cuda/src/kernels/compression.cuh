// Groups of positions as one row each: `spillway_ops::Pooling` and `Picking`.
#pragma once
#include "latent.cuh"
#include "selection.cuh"

HOST struct Pooling {
    const float *values, *gates, *bias;
    float* out;
    const Cursor* cursor;
    u64 state_offset;
    u32 tokens, width, inputs, group_positions, ring_rows;
    // The first token that stays in the ring.
    u32 first_kept;

    // A position's values, and then its gates.
    DEVICE float* ring(u32 position) const { return (float*)(cursor->state + state_offset) + position % ring_rows * 2 * inputs; }
};

// A thread for each float of the result. Bound by the latency of its loads.
KERNEL(pool_groups, THREADS, 4, Pooling) {
    u32 at = blockIdx.x * THREADS + threadIdx.x, token = at / a.width, first = a.cursor->position, end = first + token + 1;
    if (token >= a.tokens) return;
    if (end % a.group_positions != 0) {
        a.out[at] = 0;
        return;
    }
    float top = __uint_as_float(0xff7fffff), sum = 0, total = 0;
#pragma unroll 4
    for (u32 position = end - min(end, a.group_positions * (a.inputs / a.width)); position < end; position++) {
        u32 column = at % a.width + (position < end - a.group_positions ? 0 : a.inputs - a.width);
        const float* values = position < first ? a.ring(position) : a.values + (position - first) * a.inputs;
        const float* gates = position < first ? values + a.inputs : a.gates + (position - first) * a.inputs;
        float logit = gates[column] + (a.bias ? a.bias[position % a.group_positions * a.inputs + column] : 0.0f);
        float higher = fmaxf(top, logit), faded = __expf(top - higher), weight = __expf(logit - higher);
        sum = fmaf(weight, values[column], sum * faded), total = fmaf(total, faded, weight), top = higher;
    }
    a.out[at] = __fdividef(sum, total);
}

KERNEL(keep_pooled, THREADS, 4, Pooling) {
    u32 at = a.first_kept * a.inputs + blockIdx.x * THREADS + threadIdx.x, token = at / a.inputs;
    if (token >= a.tokens) return;
    float* row = a.ring(a.cursor->position + token) + at % a.inputs;
    row[0] = a.values[at], row[a.inputs] = a.gates[at];
}

constexpr int MOST_PICKING_WIDTH = 128;

HOST struct Picking {
    LatentState state;
    const Cursor* cursor;
    // The blocks that were picked before may be null.
    const float *queries, *weights, *blocks;
    // [token][`score_stride` candidates], as integers in the order of the scores.
    u32* scores;
    float* out;
    // `skipped` tokens lie between the cursor and the first row.
    u32 skipped, heads, width, picks;
    u64 score_stride;
    // If `keeps_newest`, a candidate is a block of `candidate_groups`.
    u32 keeps_newest, candidate_groups, block_groups, block_count;

    DEVICE u32 visible(u32 token) const { return (cursor->position + skipped + token + 1) >> state.group_shift; }

    DEVICE u32 candidates(u32 token) const {
        u32 groups = visible(token), all = divide_up(groups, block_groups);
        return blocks ? groups - (all - min(all, block_count)) * block_groups : divide_up(groups, candidate_groups);
    }

    // What a candidate is called in the result.
    DEVICE u32 number(u32 token, u32 candidate) const {
        if (!blocks) return candidate;
        return (u32)blocks[token * block_count + candidate / block_groups] * block_groups + candidate % block_groups;
    }
};

// `score`, plus the weighted products of a group's row with so many heads.
DEVICE float add_heads(float score, const Picking& a, u32 group, const float4* queries, const float* weights, u32 heads) {
    const u8* row = a.cursor->state + a.state.row_at(group);
    float dots[SCORED_HEADS] = {};
#pragma unroll 1
    for (u32 step = 0; step < a.width / 8; step++) {
        uint2 low = *(const uint2*)(row + a.state.at(8 * step)), high = *(const uint2*)(row + a.state.at(8 * step + 4));
        add_products(dots, make_uint4(low.x, low.y, high.x, high.y), queries + 2 * step, a.width, heads);
    }
#pragma unroll
    for (u32 head = 0; head < SCORED_HEADS; head++) {
        if (head < heads) score = fmaf(weights[head], fmaxf(dots[head], 0.0f), score);
    }
    return score;
}

// A thread for each candidate, and a row of blocks for each token.
KERNEL(score_candidates, THREADS, 2, Picking) {
    __shared__ float4 queries[SCORED_HEADS * MOST_PICKING_WIDTH / 4];
    u32 token = blockIdx.y, candidates = a.candidates(token), width = a.width;
    if (candidates <= a.picks || blockIdx.x * THREADS >= candidates) return;
    u32 candidate = blockIdx.x * THREADS + threadIdx.x;
    u32 first_group = a.number(token, min(candidate, candidates - 1)) * a.candidate_groups;
    float best = lowest();
#pragma unroll 1
    for (u32 within = 0; within < a.candidate_groups; within++) {
        u32 group = min(first_group + within, a.visible(token) - 1);
        float score = 0;
#pragma unroll 1
        for (u32 first = 0; first < a.heads; first += SCORED_HEADS) {
            u32 heads = min(a.heads - first, (u32)SCORED_HEADS), row = token * a.heads + first;
            __syncthreads();
            for (u32 at = threadIdx.x; at < heads * width; at += THREADS) ((float*)queries)[at] = a.queries[row * width + at];
            __syncthreads();
            if (candidate < candidates) score = add_heads(score, a, group, queries, a.weights + row, heads);
        }
        best = fmaxf(best, score);
    }
    if (candidate >= candidates) return;
    // Adding zero makes the two zeros tie.
    u32 bits = __float_as_uint(best + 0.0f), rank = bits >> 31 ? ~bits : bits | 0x80000000;
    a.scores[token * a.score_stride + candidate] = a.keeps_newest && candidate == candidates - 1 ? 0xffffffff : rank;
}

// A block for each token.
KERNEL(pick_candidates, THREADS, 4, Picking) {
    u32 token = blockIdx.x;
    auto number = [&](u32 candidate) { return a.number(token, candidate); };
    pick_highest(a.out + token * a.picks, a.picks, a.scores + token * a.score_stride, a.candidates(token), number);
}
