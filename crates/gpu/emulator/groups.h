// What the threads of a threadgroup and of a SIMD group do together. Each thread is a fiber, and all
// 32 lanes of a SIMD group must reach the same operation.
#pragma once
#include "emulator.h"
#include "vectors.h"

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
INLINE mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

INLINE void threadgroup_barrier(mem_flags) { meet_block(); }

static void only_meet(Operands* const*) {}
INLINE void simdgroup_barrier(mem_flags) {
    Operands none;
    meet_warp(only_meet, none);
}

// Only one fiber runs at a time.
typedef uint atomic_uint;
typedef int atomic_int;
enum memory_order { memory_order_relaxed };
template <class T>
INLINE T atomic_load_explicit(const T* at, memory_order) { return *at; }
#define ATOMIC(name, result)                                             \
    template <class T>                                                   \
    INLINE T atomic_##name##_explicit(T* at, Same<T> b, memory_order) {  \
        T a = *at;                                                       \
        return *at = result, a;                                          \
    }
ATOMIC(store, b)
ATOMIC(fetch_add, a + b)
ATOMIC(fetch_max, max(a, b))

template <class T>
struct Shuffle : Operands {
    T given, taken;
    uint source;

    static void run(Operands* const* all) {
        auto lanes = (Shuffle* const*)all;
        for (int lane = 0; lane < 32; lane++) {
            require(lanes[lane]->source < 32, "a shuffle names a lane of its SIMD group");
            lanes[lane]->taken = lanes[lanes[lane]->source]->given;
        }
    }
};

template <class T>
INLINE T simd_shuffle(T value, ushort source) {
    Shuffle<T> own;
    own.given = value, own.source = source;
    meet_warp(Shuffle<T>::run, own);
    return own.taken;
}
template <class T>
INLINE T simd_shuffle_xor(T value, ushort mask) { return simd_shuffle(value, threadIdx.x % 32 ^ mask); }
template <class T>
INLINE T simd_broadcast(T value, ushort source) { return simd_shuffle(value, source); }
template <class T>
INLINE T simd_broadcast_first(T value) { return simd_shuffle(value, 0); }

// No shader can see which lane has which element, so the first has them all.
template <class T>
struct simdgroup_matrix {
    vec<T, 8> rows[8];
};
typedef simdgroup_matrix<float> simdgroup_float8x8;
typedef simdgroup_matrix<half> simdgroup_half8x8;

template <class T, bool STORES>
struct Transfer : Operands {
    T *elements, *memory;
    uint stride;
    bool transposes;

    static void run(Operands* const* all) {
        auto lanes = (Transfer* const*)all;
        const Transfer it = *lanes[0];
        for (int lane = 1; lane < 32; lane++) {
            bool is_same = lanes[lane]->memory == it.memory && lanes[lane]->stride == it.stride;
            if (!is_same) require(false, "the lanes of a SIMD group load or store the same matrix");
        }
        for (uint index = 0; index < 64; index++) {
            uint row = index / 8, column = index % 8;
            T& stored = it.memory[it.transposes ? column * it.stride + row : row * it.stride + column];
            if (STORES) stored = it.elements[index];
            else it.elements[index] = stored;
        }
    }
};

// naga gives no origin but zero.
template <class T>
INLINE void simdgroup_load(simdgroup_matrix<T>& to, const T* from, uint stride, int = 0, bool transposes = false) {
    Transfer<T, false> own{{}, (T*)to.rows, (T*)from, stride, transposes};
    meet_warp(own.run, own);
}
template <class T>
INLINE void simdgroup_store(simdgroup_matrix<T> from, T* to, uint stride, int = 0, bool transposes = false) {
    Transfer<T, true> own{{}, (T*)from.rows, to, stride, transposes};
    meet_warp(own.run, own);
}

// Metal does not say in which order it adds. This order is one that no other kernel has.
template <class T, class Factor>
__attribute__((noinline)) static void simdgroup_multiply_accumulate(simdgroup_matrix<T>& sum,
    const simdgroup_matrix<Factor>& a, const simdgroup_matrix<Factor>& b, const simdgroup_matrix<T>& addend) {
    if (threadIdx.x % 32 != 0) return;
    for (int row = 0; row < 8; row++) {
        vec<T, 8> products = 0;
        for (int step = 7; step >= 0; step--) products += T(a.rows[row][step]) * convert<vec<T, 8>>(b.rows[step]);
        sum.rows[row] = addend.rows[row] + products;
    }
}

}  // namespace metal
