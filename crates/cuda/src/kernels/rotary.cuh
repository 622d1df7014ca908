// Norms and rotates the queries in place, and stores the keys and values as halves.
#pragma once
#include "attention.cuh"

// A block for each token and head: the queries, then the keys, then the values.
KERNEL(rotate, 128, 8, Attention) {
    __shared__ float head[512];
    const Attention& a = arguments;
    const Cursor cursor = a.cursors[blockIdx.z];
    u32 token = blockIdx.x, stored_head = blockIdx.y - a.heads, count = a.angle_count;
    bool is_query = blockIdx.y < a.heads, is_value = !is_query && stored_head >= a.key_heads;
    float* query = a.query(token, blockIdx.y);
    const float* entry = (is_value ? a.values : a.keys) + (a.row(token) * a.key_heads + stored_head % a.key_heads) * a.width;
    const float *x = is_query ? query : entry, *angles = a.angles + a.row(token) * 2 * count;
    const float* norm = is_value ? nullptr : is_query ? a.query_norm : a.key_norm;
    float factor = norm ? head_norm_factor(x, a.width, is_query ? a.query_epsilon : a.key_epsilon) : 1.0f;
    for (u32 at = threadIdx.x; at < a.width; at += 128) head[at] = norm ? x[at] * factor * norm[at] : x[at];
    __syncthreads();
    for (u32 at = threadIdx.x; at < a.width; at += 128) {
        float value = head[at];
        if (!is_value && at < 2 * count) {
            bool second = a.adjacent ? at % 2 : at >= count;
            u32 angle = a.adjacent ? at / 2 : at - second * count, distance = a.adjacent ? 1 : count;
            float other = second ? head[at - distance] : -head[at + distance];
            value = fmaf(value, angles[angle], other * angles[count + angle]);
        }
        if (is_query) {
            query[at] = value;
        } else {
            a.stored(cursor, cursor.position + token, stored_head)[at] = to_half(value);
        }
    }
}
