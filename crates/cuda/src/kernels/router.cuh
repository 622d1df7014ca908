// `spillway_ops::Router`: the priorities by which a block ranks one token's experts.
#pragma once
#include "common.cuh"

HOST constexpr int MOST_GROUPS = 64;
HOST constexpr float ROUTER_EPSILON = 1e-20f;

HOST enum class Score : u32 { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

// `fmaxf` turns a NaN into minus infinity; adding zero makes the two zeros tie.
DEVICE float comparable(float value) { return fmaxf(value, lowest()) + 0.0f; }

// An integer in the order of comparable values, in which the lower index wins a tie.
DEVICE u64 key_of(float value, u32 index) {
    u32 bits = __float_as_uint(value);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

// A vector may be null, and `groups` zero.
HOST struct Router {
    const float *selection_bias, *expert_scales;
    Score score;
    u16 ranks_logits, normalize;
    u32 groups, kept_groups, summed;
    float scale;

    // Turns `values` from logits into scores, and makes the keys of the priorities.
    DEVICE void prioritize(float* values, u64* keys, u32 experts) const {
        __shared__ u64 group_keys[MOST_GROUPS];
        float top = lowest(), total = 0;
        if (score == Score::SOFTMAX) {
#pragma unroll 1
            for (u32 expert = 0; expert < experts; expert++) top = fmaxf(top, values[expert]);
#pragma unroll 1
            for (u32 expert = lane(); expert < experts; expert += 32) total += __expf(values[expert] - top);
            total = sum_lanes(total);
            __syncthreads();
        }
        auto priority = [&](u32 expert) { return comparable(values[expert] + (selection_bias ? selection_bias[expert] : 0)); };
#pragma unroll 1
        for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
            float logit = values[expert];
            values[expert] = score == Score::SOFTMAX   ? __fdividef(__expf(logit - top), total)
                             : score == Score::SIGMOID ? sigmoid(logit)
                                                       : sqrtf(softplus(logit));
            keys[expert] = key_of(priority(expert), expert);
        }
        __syncthreads();
        if (groups == 0) return;
        u32 size = experts / groups;
        if (threadIdx.x < groups) {
            float best = lowest(), second = lowest();
#pragma unroll 1
            for (u32 expert = threadIdx.x * size; expert < (threadIdx.x + 1) * size; expert++) {
                second = fmaxf(second, fminf(best, priority(expert))), best = fmaxf(best, priority(expert));
            }
            group_keys[threadIdx.x] = key_of(comparable(best + (summed == 2 ? second : 0)), threadIdx.x);
        }
        __syncthreads();
#pragma unroll 1
        for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
            u32 rank = 0;
#pragma unroll 1
            for (u32 other = 0; other < groups; other++) rank += group_keys[other] > group_keys[expert / size];
            if (rank >= kept_groups) keys[expert] = key_of(lowest(), expert);
        }
        __syncthreads();
    }
};
