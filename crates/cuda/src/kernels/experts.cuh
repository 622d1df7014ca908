// Routing, and the sum of the picked experts' outputs. Pick `token * per_token + rank` has a
// weight, and a row in each of the experts' buffers.
#pragma once
#include "elementwise.cuh"
#include "router.cuh"

HOST constexpr int MOST_EXPERTS = 1024;
// The most picks of a few tokens.
HOST constexpr int FEW_PICKS = 16 * 32;

// The host wrote the table before the launch, so it crosses the bus while earlier kernels run.
DEVICE void fetch_slots(u64* to, const volatile u64* slots, u32 experts) {
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) to[expert] = slots[expert];
}

HOST struct Route {
    const float* logits;
    // Each pick's weight and expert. A prediction has neither.
    float* weights;
    u32* picks;
    Router router;
    // In the host's memory: the picks, which it waits for, and each expert's slot or zero.
    volatile u32* mailbox;
    const volatile u64* slots;
    // With `slots`, which a lone token has, a job for each pick, which is empty if its expert is not on the card.
    Job* jobs;
    u32 tokens, experts, per_token, unused;
    // Unrelated work for the blocks after the tokens', which saves it a launch.
    Elementwise rider;
};

// A block for each token. An expert's rank is the number of those that come before it.
EAGER_KERNEL(route, THREADS, 4, Route) {
    __shared__ u64 keys[MOST_EXPERTS], slots[MOST_EXPERTS];
    // Logits if the router ranks those, and otherwise scores.
    __shared__ float values[MOST_EXPERTS], picked[32];
    __shared__ u32 experts[32];
    if (a.slots && blockIdx.x == 0) fetch_slots(slots, a.slots, a.experts);
    await_earlier_kernels();
    if (blockIdx.x >= a.tokens) return change_floats(a.rider, blockIdx.x - a.tokens);
    u32 first_pick = blockIdx.x * a.per_token;
    for (u32 expert = threadIdx.x; expert < a.experts; expert += THREADS) {
        values[expert] = comparable(a.logits[(u64)blockIdx.x * a.experts + expert]);
        keys[expert] = key_of(values[expert], expert);
    }
    __syncthreads();
    const Router& router = a.router;
    if (!router.ranks_logits) router.prioritize(values, keys, a.experts);
    for (u32 expert = threadIdx.x; expert < a.experts; expert += THREADS) {
        u64 key = keys[expert];
        u32 rank = 0;
#pragma unroll 16
        for (u32 other = 0; other < a.experts; other++) rank += keys[other] > key;
        if (rank >= a.per_token) continue;
        picked[rank] = values[expert], experts[rank] = expert;
        a.mailbox[first_pick + rank] = expert;
        if (a.slots) a.jobs[rank] = {slots[expert], rank, slots[expert] != 0};
    }
    __syncthreads();
    if (warp() > 0 || !a.weights) return;
    float share = lane() >= a.per_token ? 0 : router.ranks_logits ? __expf(picked[lane()] - picked[0]) : picked[lane()];
    float total = share;
    if (router.ranks_logits && !router.normalize) {
        total = 0;
        for (u32 expert = lane(); expert < a.experts; expert += 32) total += __expf(values[expert] - picked[0]);
    }
    // The epsilon is lost in a sum of odds, which is at least one.
    total = router.ranks_logits || router.normalize ? sum_lanes(total) + ROUTER_EPSILON : 1.0f;
    if (lane() >= a.per_token) return;
    float own = router.expert_scales ? router.expert_scales[experts[lane()]] : 1.0f;
    a.weights[first_pick + lane()] = __fdividef(share, total) * router.scale * own;
    a.picks[first_pick + lane()] = experts[lane()];
}

HOST struct Group {
    const u32* picks;
    const volatile u64* slots;
    u32* order;
    Job* jobs;
    u32 count, experts;
    u64 job_rows;
    // The tokens, for the blocks after the first.
    Quantize rider;
};

// Sorts a few tokens' picks by expert, so that they share its weights. There are as many jobs as
// picks, and the empty ones come last. An expert that is not on the card has none.
EAGER_KERNEL(group, THREADS, 4, Group) {
    __shared__ u64 slots[MOST_EXPERTS];
    __shared__ u32 picks[FEW_PICKS];
    __shared__ Job jobs[FEW_PICKS];
    if (blockIdx.x == 0) fetch_slots(slots, a.slots, a.experts);
    await_earlier_kernels();
    if (blockIdx.x > 0) return a.rider.round_job(0, blockIdx.x - 1);
    for (u32 pick = threadIdx.x; pick < a.count; pick += THREADS) picks[pick] = a.picks[pick];
    __syncthreads();
    for (u32 pick = threadIdx.x; pick < a.count; pick += THREADS) {
        u32 expert = picks[pick], lower = 0, same = 0, earlier = 0, rows = a.job_rows;
#pragma unroll 8
        for (u32 other = 0; other < a.count; other++) {
            lower += picks[other] < expert, same += picks[other] == expert;
            earlier += picks[other] == expert && other < pick;
        }
        bool leads = slots[expert] != 0 && earlier % rows == 0;
        a.order[lower + earlier] = pick;
        jobs[pick] = {slots[expert], lower + earlier, leads ? min(rows, same - earlier) : 0};
    }
    __syncthreads();
    for (u32 pick = threadIdx.x; pick < a.count; pick += THREADS) {
        u32 full = 0;
#pragma unroll 8
        for (u32 other = 0; other < pick; other++) full += jobs[other].count > 0;
        a.jobs[jobs[pick].count > 0 ? full : a.count - 1 - (pick - full)] = jobs[pick];
    }
}

HOST enum Gating : u32 { GATED_BY_SILU, GATED_BY_GELU, CLAMPED, CLAMPED_SILU, SOFTCAPPED };

// The input of an expert's last matrix, where that is more than the `silu(gate) * up` that a
// product makes on its way.
HOST struct Join {
    Selection selection;
    const float *gates, *ups, *gate_biases, *up_biases;
    const u32* picks;
    float* out;
    Gating gating;
    u32 width, interleaved, job_blocks;
    // Soft caps are the gate's and then up's.
    float slope, limit;

    // Float `place` of a pick's gates followed by its ups, with its bias.
    DEVICE float at(u64 pick, u32 place) const {
        bool is_up = place >= width;
        u32 column = place - is_up * width;
        float value = (is_up ? ups : gates)[pick * width + column];
        if (!gate_biases) return value;
        u32 start = picks[pick] * width;
        return value + (interleaved ? gate_biases[2 * start + place] : (is_up ? up_biases : gate_biases)[start + column]);
    }
};

KERNEL(join, THREADS, 4, Join) {
    Job job = a.selection.job(blockIdx.x / a.job_blocks);
    u32 at = blockIdx.x % a.job_blocks * THREADS + threadIdx.x, column = at % a.width;
    if (at / a.width >= job.count) return;
    u64 pick = a.selection.row(job.first + at / a.width);
    float gate = a.at(pick, column << a.interleaved), up = a.at(pick, a.interleaved ? 2 * column + 1 : a.width + column);
    if (a.gating == SOFTCAPPED) {
        a.out[pick * a.width + column] = portable_cap(up, a.limit) * (portable_cap(gate, a.slope) * portable_sigmoid(gate));
        return;
    }
    if (a.gating == CLAMPED || a.gating == CLAMPED_SILU) gate = at_most(gate, a.limit), up = within(up, a.limit);
    if (a.gating == CLAMPED) up += 1;
    a.out[pick * a.width + column] = up * (gate * portable_sigmoid(a.gating == GATED_BY_GELU ? gelu_argument(gate) : a.slope * gate));
}

HOST struct Combine {
    float* residual;
    const float *outputs, *weights, *biases;
    const u32* picks;
    // If there are any, `residual += sigmoid(gate) * shared` comes first.
    const float *shared, *gate;
    u32 floats, width, per_token;
    float scale;
};

KERNEL(combine, THREADS, 4, Combine) {
    u32 at = blockIdx.x * THREADS + threadIdx.x, token = at / a.width;
    if (at >= a.floats) return;
    float residual = a.residual[at], sum = 0;
    if (a.shared) residual = fmaf(sigmoid(a.gate[token]), a.shared[at], residual);
    const float* weights = a.weights + token * a.per_token;
    const float* outputs = a.outputs + (u64)token * a.per_token * a.width + at % a.width;
    // In router order, so the result does not depend on which expert arrived first.
#pragma unroll 8
    for (u32 rank = 0; rank < a.per_token; rank++) sum = fmaf(weights[rank], outputs[rank * a.width], sum);
#pragma unroll 1
    for (u32 rank = 0; a.biases && rank < a.per_token; rank++) {
        sum = fmaf(weights[rank], a.biases[a.picks[token * a.per_token + rank] * a.width + at % a.width], sum);
    }
    a.residual[at] = fmaf(a.scale, sum, residual);
}
