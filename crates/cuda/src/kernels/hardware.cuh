// The instructions that C++ has no name for. All that compute exist on sm_75, so every card runs
// the same arithmetic.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__

// `blocks` is how many blocks a multiprocessor should hold, which bounds the registers.
#define ENTRY(name, threads, blocks, Arguments)                         \
    extern "C" __global__ __launch_bounds__(threads, blocks) void name( \
        const __grid_constant__ Arguments arguments)

// From sm_90 on, a kernel in a graph may start before those ahead of it have ended. The loader takes
// the mark off these two lines there.
DEVICE void admit_later_kernels() { asm volatile("//sm_90 griddepcontrol.launch_dependents;"); }
DEVICE void await_earlier_kernels() { asm volatile("//sm_90 griddepcontrol.wait;" ::: "memory"); }

// The loader makes this a zero on a card without matrix units. Either way the driver sees a constant,
// and translates only one side of a branch on it.
DEVICE bool has_matrix_units() {
    u32 has;
    asm("mov.u32 %0, 1; //matrix units" : "=r"(has));
    return has;
}

// The shared memory whose size the launch gives.
DEVICE u8* launch_memory() {
    extern __shared__ uint4 memory[];
    return (u8*)memory;
}

DEVICE float from_half(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

DEVICE u32 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// `(a - b) * factor` for two pairs of halves.
DEVICE u32 scaled_difference(u32 a, u32 b, u32 factor) {
    u32 difference, product;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(difference), "r"(factor));
    return product;
}

DEVICE u64 clock_nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// `sum` plus the products of four pairs of signed bytes.
DEVICE int dot_bytes(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
    return sum;
}

// sums (8 x 8) += a (8 x 16) * b (16 x 8), of signed bytes. Lane 4g + t has columns 4t to 4t + 3
// of row g of `a`, the same of column g of `b`, and columns 2t and 2t + 1 of row g of `sums`.
DEVICE void multiply_bytes(int (&sums)[2], u32 a, u32 b) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(sums[0]), "+r"(sums[1])
                 : "r"(a), "r"(b));
}

// sums (16 x 8) += a (16 x 8) * b (8 x 8), of halves. Lane 4g + t has columns 2t and 2t + 1 of
// rows g and g + 8 of `a` and of `sums`, and those rows of column g of `b`.
DEVICE void multiply_halves(float (&sums)[4], u32 upper, u32 lower, u32 b) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper), "r"(lower), "r"(b));
}
