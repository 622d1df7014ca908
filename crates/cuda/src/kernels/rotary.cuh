// Norms and rotates the queries in place, and stores the keys and values.
#pragma once
#include "attention.cuh"

// Puts `x`, after its norm if it has one, in the shared memory of a block of 128 threads.
DEVICE void norm_head(float* head, const float* x, u32 width, const float* norm, float epsilon) {
    float factor = norm ? head_norm_factor(x, width, epsilon) : 1.0f;
    for (u32 at = threadIdx.x; at < width; at += 128) head[at] = norm ? x[at] * factor * norm[at] : x[at];
    __syncthreads();
}

DEVICE float rotated(const float* head, u32 at, const float* angles, u32 count, bool adjacent) {
    if (at >= 2 * count) return head[at];
    bool second = adjacent ? at % 2 : at >= count;
    u32 angle = adjacent ? at / 2 : at - second * count, distance = adjacent ? 1 : count;
    float other = second ? head[at - distance] : -head[at + distance];
    return fmaf(head[at], angles[angle], other * angles[count + angle]);
}

// Rounds a head to eight bits. `value` gives its elements, and each warp finds the scale for itself.
template <class Value>
DEVICE void store_bytes(u8* stored, u32 width, Value value) {
    // Compared as integers, a NaN is the largest, and so reaches the result through the scale.
    u32 largest = 0;
#pragma unroll 1
    for (u32 at = lane(); at < width; at += 32) largest = max(largest, __float_as_uint(value(at)) & 0x7fffffffu);
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) largest = max(largest, exchange(largest, distance));
    u32 scale = to_half(__uint_as_float(largest) * (1.0f / 127));
    float inverse = scale ? __fdividef(1.0f, from_half(scale)) : 0;
    if (threadIdx.x == 0) *(u32*)(stored + width) = scale * 0x10001;
#pragma unroll 1
    for (u32 at = threadIdx.x; at < width; at += 128) stored[at] = 128 + min(max(__float2int_rn(value(at) * inverse), -127), 127);
}

// A block for each token and head: the queries, then the keys, then the values.
KERNEL(rotate, 128, 8, Attention) {
    __shared__ float head[512];
    const Cursor cursor = a.cursors[blockIdx.z];
    u32 token = blockIdx.x, stored_head = blockIdx.y - a.heads;
    bool is_query = blockIdx.y < a.heads, is_value = !is_query && stored_head >= a.key_heads;
    float* query = a.query(token, blockIdx.y);
    const float* entry = (is_value ? a.values : a.keys) + (a.row(token) * a.key_heads + stored_head % a.key_heads) * a.width;
    const float* norm = is_value ? nullptr : is_query ? a.query_norm : a.key_norm;
    norm_head(head, is_query ? query : entry, a.width, norm, is_query ? a.query_epsilon : a.key_epsilon);
    u8* stored = a.stored(cursor, a.position(cursor, token) % a.ring, stored_head);
    const float* angles = a.angles + a.row(token) * 2 * a.angle_count;
    auto element = [&](u32 at) { return rotated(head, at, angles, is_value ? 0 : a.angle_count, a.adjacent); };
    if (a.eight_bits && !is_query) return store_bytes(stored, a.width, element);
    for (u32 at = threadIdx.x; at < a.width; at += 128) {
        float value = element(at);
        if (is_query) {
            query[at] = value;
        } else {
            ((u16*)stored)[at] = to_half(value);
        }
    }
}
