// The choice of the groups that sparse attention sees: their keys, their scores, and the highest.
// The scores are in `f32`, since a rounding could change which groups are picked.
#pragma once
#include "rotary.cuh"

// The query heads, of one token or several, that share a reading of the keys.
HOST constexpr int SCORED_HEADS = 16;
constexpr int MOST_INDEX_WIDTH = 256;

HOST struct Indexer {
    float* queries;
    const float *keys, *angles, *group_angles, *query_norm, *key_norm;
    // [token][`score_stride` groups].
    float* scores;
    float* out;
    const Cursor* cursor;
    u64 state_offset;
    // `skipped` tokens lie between the cursor and the first row.
    u32 position_bytes, skipped, tokens, heads, width, angle_count, group_positions, picks, score_stride, score_blocks;
    float query_epsilon, key_epsilon;

    DEVICE u32 position(u32 token) const { return cursor->position + skipped + token; }
    DEVICE u32 groups(u32 token) const { return (position(token) + 1) / group_positions; }
    DEVICE u16* stored(u32 position) const { return (u16*)(cursor->state + state_offset + (u64)position * position_bytes); }
};

// A block for each token and head: the queries, which it changes in place, and then the key.
KERNEL(index_keys, 128, 8, Indexer) {
    __shared__ float plain[MOST_INDEX_WIDTH], head[MOST_INDEX_WIDTH];
    u32 token = blockIdx.x, position = a.position(token);
    bool is_query = blockIdx.y < a.heads, is_rotated = is_query || (position + 1) % a.group_positions == 0;
    float* query = a.queries + ((u64)token * a.heads + blockIdx.y) * a.width;
    for (u32 at = threadIdx.x; at < a.width; at += 128) {
        auto key = [&](u32 back) { return back <= token ? to_half(a.keys[(token - back) * a.width + at]) : a.stored(position - back)[at]; };
        if (is_query) {
            plain[at] = query[at];
        } else if (is_rotated) {
            float sum = 0;
#pragma unroll 1
            for (u32 back = 0; back < a.group_positions; back++) sum += from_half(key(back));
            plain[at] = sum / (float)a.group_positions;
        } else {
            a.stored(position)[at] = key(0);
        }
    }
    if (!is_rotated) return;
    __syncthreads();
    norm_head(head, plain, a.width, is_query ? a.query_norm : a.key_norm, is_query ? a.query_epsilon : a.key_epsilon);
    const float* angles = (is_query ? a.angles : a.group_angles) + token * 2 * a.angle_count;
    for (u32 at = threadIdx.x; at < a.width; at += 128) {
        float value = rotated(head, at, angles, a.angle_count, false);
        if (is_query) {
            query[at] = value;
        } else {
            a.stored(position)[at] = to_half(value);
        }
    }
}

// Adds the products of eight `halves` of a key with the same floats of so many queries of `width`.
DEVICE void add_products(float (&dots)[SCORED_HEADS], uint4 halves, const float4* queries, u32 width, u32 rows) {
    u32 pairs[4] = {halves.x, halves.y, halves.z, halves.w};
    float key[8];
#pragma unroll
    for (int i = 0; i < 8; i++) key[i] = from_half(pairs[i / 2] >> i % 2 * 16);
#pragma unroll
    for (u32 row = 0; row < SCORED_HEADS; row++) {
        if (row >= rows) break;
        float4 low = queries[row * width / 4], high = queries[row * width / 4 + 1];
        float query[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 8; i++) dots[row] = fmaf(query[i], key[i], dots[row]);
    }
}

// A thread for each group, and a block for as many tokens as have SCORED_HEADS heads.
KERNEL(score_groups, THREADS, 2, Indexer) {
    __shared__ float4 queries[SCORED_HEADS * MOST_INDEX_WIDTH / 4];
    u32 first_token = blockIdx.x / a.score_blocks * (SCORED_HEADS / a.heads), first_group = blockIdx.x % a.score_blocks * THREADS;
    u32 tokens = min(SCORED_HEADS / a.heads, a.tokens - first_token), rows = tokens * a.heads;
    u32 groups = a.groups(first_token + tokens - 1), group = first_group + threadIdx.x;
    if (groups <= a.picks || first_group >= groups) return;
    for (u32 at = threadIdx.x; at < rows * a.width; at += THREADS) ((float*)queries)[at] = a.queries[first_token * a.heads * a.width + at];
    __syncthreads();
    if (group >= groups) return;
    const uint4* stored = (const uint4*)a.stored((group + 1) * a.group_positions - 1);
    float dots[SCORED_HEADS] = {};
    uint4 next = stored[0];
#pragma unroll 1
    for (u32 step = 0; step < a.width / 8; step++) {
        uint4 halves = next;
        next = stored[min(step + 1, a.width / 8 - 1)];
        add_products(dots, halves, queries + 2 * step, a.width, rows);
    }
    float score = 0, *out = a.scores + (u64)first_token * a.score_stride + group;
    u32 heads = 0;
#pragma unroll
    for (u32 row = 0; row < SCORED_HEADS; row++) {
        score += fmaxf(dots[row], 0.0f);
        if (row < rows && ++heads == a.heads) *out = score, out += a.score_stride, score = 0, heads = 0;
    }
}

// The `picks`-th highest of some scores, found a byte at a time. They compare as integers.
// `picks` becomes the number of those that tie with it and are among the highest.
DEVICE u32 find_threshold(const u32* scores, u32 count, u32& picks) {
    __shared__ u32 counts[THREADS], found[2];
    u32 threshold = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 4
        for (u32 at = threadIdx.x; at < count; at += THREADS) {
            if ((scores[at] ^ threshold) >> shift < 256) atomicAdd(&counts[scores[at] >> shift & 255], 1u);
        }
        __syncthreads();
        u32 above = 0;
#pragma unroll 8
        for (u32 byte = threadIdx.x + 1; byte < THREADS; byte++) above += counts[byte];
        if (above < picks && picks <= above + counts[threadIdx.x]) found[0] = threadIdx.x, found[1] = above;
        __syncthreads();
        threshold |= found[0] << shift, picks -= found[1];
    }
    return threshold;
}

// A block writes the `number` of each of the highest scores. Each warp goes through an eighth of
// them, in order.
template <class Number>
DEVICE void pick_highest(float* out, u32 picks, const u32* scores, u32 groups, Number number) {
    __shared__ uint2 counted[WARPS];
    u32 wanted_ties = picks;
    if (groups <= picks) {
        for (u32 at = threadIdx.x; at < picks; at += THREADS) out[at] = at < groups ? (float)number(at) : -1.0f;
        return;
    }
    u32 threshold = find_threshold(scores, groups, wanted_ties), share = divide_up(groups, WARPS);
    u32 start = warp() * share, end = min(start + share, groups), higher = 0, ties = 0;
#pragma unroll 4
    for (u32 at = start + lane(); at < end; at += 32) higher += scores[at] > threshold, ties += scores[at] == threshold;
    higher = sum_lanes(higher), ties = sum_lanes(ties);
    if (lane() == 0) counted[warp()] = make_uint2(higher, ties);
    __syncthreads();
    higher = ties = 0;
    for (int before = 0; before < warp(); before++) higher += counted[before].x, ties += counted[before].y;
#pragma unroll 2
    for (u32 first = start; first < end; first += 32) {
        u32 at = first + lane(), lanes_before = (1u << lane()) - 1;
        bool is_higher = at < end && scores[at] > threshold, is_tie = at < end && scores[at] == threshold;
        u32 higher_lanes = __ballot_sync(0xffffffff, is_higher), tie_lanes = __ballot_sync(0xffffffff, is_tie);
        u32 ties_before = ties + __popc(tie_lanes & lanes_before);
        if (is_higher || (is_tie && ties_before < wanted_ties)) {
            out[higher + __popc(higher_lanes & lanes_before) + min(ties_before, wanted_ties)] = (float)number(at);
        }
        higher += __popc(higher_lanes), ties += __popc(tie_lanes);
    }
}

// A block for each token. No score is negative, so their bits are in their order.
KERNEL(pick_groups, THREADS, 4, Indexer) {
    const u32* scores = (const u32*)a.scores + (u64)blockIdx.x * a.score_stride;
    pick_highest(a.out + blockIdx.x * a.picks, a.picks, scores, a.groups(blockIdx.x), [](u32 group) { return group; });
}
