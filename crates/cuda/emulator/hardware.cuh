// Takes the place of the kernels' `hardware.cuh`, and of what CUDA adds to C++.
#pragma once
#include <immintrin.h>
#include <math.h>

#include <algorithm>
#include <bit>
#include <chrono>

#include "block.h"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE inline
#define __shared__ static

#define ENTRY(name, threads, blocks, Arguments)                                       \
    static void name(const Arguments& arguments);                                     \
    static bool name##_is_listed = enlist({PTX, #name, threads, sizeof(Arguments),    \
                                           [](const void* a) { name(*(const Arguments*)a); }}); \
    static void name(const Arguments& arguments)

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
DEVICE uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
DEVICE uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
DEVICE float2 make_float2(float x, float y) { return {x, y}; }
DEVICE float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

using std::max, std::min;
#define __uint_as_float std::bit_cast<float, u32>
#define __int_as_float std::bit_cast<float, int>
#define __float_as_uint std::bit_cast<u32, float>
#define __float_as_int std::bit_cast<int, float>
#define __expf expf
#define __popc __builtin_popcount
#define __ldg(address) (*(address))
#define __syncthreads meet_block

DEVICE float __fdividef(float a, float b) { return a * (1 / b); }
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
DEVICE int __float2int_rn(float x) { return x == x ? (int)rintf(x) : 0; }
DEVICE float from_half(u32 bits) { return _cvtsh_ss(bits); }
DEVICE u32 to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
DEVICE u64 clock_nanoseconds() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }
DEVICE void __threadfence_system() {}
DEVICE void admit_later_kernels() {}
DEVICE void await_earlier_kernels() {}
DEVICE bool has_matrix_units() { return running->matrix_units; }
DEVICE void atomicAdd(u32* sum, u32 amount) { *sum += amount; }
DEVICE u8* launch_memory() { return dynamic_memory; }
DEVICE void prefetch(const void* address) { (void)*(const volatile u8*)address; }

DEVICE u32 scaled_difference(u32 a, u32 b, u32 factor) {
    auto half = [&](int at) { return to_half(from_half(to_half(from_half(a >> at) - from_half(b >> at))) * from_half(factor >> at)); };
    return half(0) | half(16) << 16;
}

DEVICE u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    u32 word = 0;
    for (int i = 0; i < 4; i++) word |= (((u64)high << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return word;
}

DEVICE void __syncwarp() {
    Operands none;
    meet_warp([](Operands* const*) {}, none);
}

template <class T>
DEVICE T __shfl_xor_sync(u32, T value, u32 distance) {
    Operands own = {{std::bit_cast<u32>(value), distance}};
    meet_warp([](Operands* const* lanes) {
        for (u32 lane = 0; lane < 32; lane++) lanes[lane]->results[0] = lanes[lane ^ lanes[lane]->inputs[1]]->inputs[0];
    }, own);
    return std::bit_cast<T>(own.results[0]);
}

DEVICE u32 __shfl_sync(u32 lanes, u32 value, u32 from, u32 group) {
    return __shfl_xor_sync(lanes, value, threadIdx.x % group ^ from);
}

DEVICE u32 __ballot_sync(u32, bool vote) {
    Operands own = {{vote}};
    meet_warp([](Operands* const* lanes) {
        u32 votes = 0;
        for (u32 lane = 0; lane < 32; lane++) votes |= lanes[lane]->inputs[0] << lane;
        for (u32 lane = 0; lane < 32; lane++) lanes[lane]->results[0] = votes;
    }, own);
    return own.results[0];
}

DEVICE int dot_bytes(u32 a, u32 b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (int8_t)(a >> i) * (int8_t)(b >> i);
    return sum;
}

DEVICE void multiply_bytes(int (&sums)[2], u32 a, u32 b) {
    require(has_matrix_units(), "a kernel that is told to do without matrix units does");
    Operands own = {{a, b}};
    meet_warp([](Operands* const* lanes) {
        u32 rows[32], columns[32];
        for (int lane = 0; lane < 32; lane++) rows[lane] = lanes[lane]->inputs[0], columns[lane] = lanes[lane]->inputs[1];
        for (int cell = 0; cell < 64; cell++) {
            int sum = 0;
            for (int k = 0; k < 16; k++) sum += ((int8_t*)rows)[cell / 8 * 16 + k] * ((int8_t*)columns)[cell % 8 * 16 + k];
            lanes[cell / 2]->results[cell % 2] = sum;
        }
    }, own);
    for (int i = 0; i < 2; i++) sums[i] += own.results[i];
}

DEVICE void multiply_halves(float (&sums)[4], u32 upper, u32 lower, u32 b) {
    Operands own = {{upper, lower, b}};
    meet_warp([](Operands* const* lanes) {
        float floats[3][64];
        for (int i = 0; i < 192; i++) floats[i / 64][i % 64] = from_half(lanes[i % 64 / 2]->inputs[i / 64] >> i % 2 * 16);
        for (int cell = 0; cell < 128; cell++) {
            float sum = 0;
            for (int k = 0; k < 8; k++) sum += floats[cell / 64][cell % 64 / 8 * 8 + k] * floats[2][cell % 8 * 8 + k];
            lanes[cell % 64 / 2]->results[cell / 64 * 2 + cell % 2] = __float_as_uint(sum);
        }
    }, own);
    for (int i = 0; i < 4; i++) sums[i] += __uint_as_float(own.results[i]);
}
