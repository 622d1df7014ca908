// Routing, and the sum of the picked experts' outputs. Pick `token * per_token + rank` has a
// weight, and a row in each of the experts' buffers.
#pragma once
#include "elementwise.cuh"

constexpr int MOST_EXPERTS = 1024;

struct Route {
    const float* logits;
    float* weights;
    // In the host's memory: the picks, which it waits for, and each expert's slot or zero.
    volatile u32* mailbox;
    const volatile u64* slots;
    // With `slots`, a job for each pick, which is empty if its expert is not on the card.
    Job* jobs;
    u32 tokens, experts, per_token, normalize;
    // Unrelated work for the blocks after the tokens', which saves it a launch.
    Elementwise rider;
};

// A block for each token. An expert's rank is the number of those that come before it.
KERNEL(route, THREADS, 4, Route) {
    __shared__ u64 keys[MOST_EXPERTS];
    __shared__ float logits[MOST_EXPERTS], picked[32];
    const Route& a = arguments;
    if (blockIdx.x >= a.tokens) return change_floats(a.rider, blockIdx.x - a.tokens);
    u32 first_pick = blockIdx.x * a.per_token;
    for (u32 expert = threadIdx.x; expert < a.experts; expert += THREADS) {
        // `fmaxf` turns a NaN into minus infinity; adding zero makes the two zeros tie.
        logits[expert] = fmaxf(a.logits[(u64)blockIdx.x * a.experts + expert], lowest()) + 0.0f;
        u32 bits = __float_as_uint(logits[expert]);
        keys[expert] = (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~expert;
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < a.experts; expert += THREADS) {
        // Asked for early, because it crosses the bus.
        u64 slot = a.slots ? a.slots[expert] : 0, key = keys[expert];
        u32 rank = 0;
#pragma unroll 16
        for (u32 other = 0; other < a.experts; other++) rank += keys[other] > key;
        if (rank >= a.per_token) continue;
        picked[rank] = logits[expert];
        a.mailbox[first_pick + rank] = expert;
        if (a.slots) a.jobs[first_pick + rank] = {slot, first_pick + rank, slot != 0};
    }
    __syncthreads();
    if (warp() > 0) return;
    float share = lane() < a.per_token ? __expf(picked[lane()] - picked[0]) : 0, total = share;
    if (!a.normalize) {
        total = 0;
        for (u32 expert = lane(); expert < a.experts; expert += 32) total += __expf(logits[expert] - picked[0]);
    }
    total = sum_lanes(total);
    if (lane() < a.per_token) a.weights[first_pick + lane()] = __fdividef(share, total);
}

struct Combine {
    float* residual;
    const float *outputs, *weights;
    // If there are any, `residual += sigmoid(gate) * shared` comes first.
    const float *shared, *gate;
    u32 floats, width, per_token;
    float scale;
};

KERNEL(combine, THREADS, 4, Combine) {
    const Combine& a = arguments;
    u32 at = blockIdx.x * THREADS + threadIdx.x, token = at / a.width;
    if (at >= a.floats) return;
    float residual = a.residual[at], sum = 0;
    if (a.shared) residual = fmaf(sigmoid(a.gate[token]), a.shared[at], residual);
    const float* weights = a.weights + token * a.per_token;
    const float* outputs = a.outputs + (u64)token * a.per_token * a.width + at % a.width;
    // In router order, so the result does not depend on which expert arrived first.
#pragma unroll 8
    for (u32 rank = 0; rank < a.per_token; rank++) sum = fmaf(weights[rank], outputs[rank * a.width], sum);
    a.residual[at] = fmaf(a.scale, sum, residual);
}
