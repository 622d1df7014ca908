// Metal's vectors and matrices, and the functions of them. The vectors are clang's own, as Apple's are.
//
// One thing differs: in a vector of booleans, true is -1. That is right for `select`, `any`, `all`
// and logic, but a shader that converts such a vector to numbers will fail its test here.
#pragma once

typedef unsigned uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
typedef __fp16 half;
constexpr half operator""h(long double value) { return value; }

template <class T, int N>
using vec = T __attribute__((ext_vector_type(N)));
#define VECTORS(name, T)       \
    typedef vec<T, 2> name##2; \
    typedef vec<T, 3> name##3; \
    typedef vec<T, 4> name##4;
#define ALL_VECTORS                                                                            \
    VECTORS(float, float) VECTORS(half, half) VECTORS(int, int) VECTORS(uint, ::uint)          \
    VECTORS(short, short) VECTORS(ushort, ::ushort) VECTORS(bool, int)                         \
    typedef vec<signed char, 4> packed_char4;                                                  \
    typedef vec<::uchar, 4> packed_uchar4;
ALL_VECTORS

#define INLINE static inline __attribute__((always_inline))

template <class T, class From>
INLINE T as_type(From value) { return __builtin_bit_cast(T, value); }

namespace metal {
using ::uint, ::ushort, ::uchar, ::half;
ALL_VECTORS

template <class T>
struct Shape {
    using Self = T;
    using Lane = T;
    static constexpr int LANES = 1;
};
template <class T, int N>
struct Shape<vec<T, N>> {
    using Self = vec<T, N>;
    using Lane = T;
    static constexpr int LANES = N;
};
// An argument that takes the type of an earlier one.
template <class T>
using Same = typename Shape<T>::Self;

template <class T, class From>
INLINE T convert(From value) {
    if constexpr (Shape<From>::LANES > 1) return __builtin_convertvector(value, T);
    else return T(typename Shape<T>::Lane(value));
}

template <int INDEX, class First, class... Rest>
INLINE auto lane_of(First first, Rest... rest) {
    if constexpr (INDEX >= Shape<First>::LANES) return lane_of<INDEX - Shape<First>::LANES>(rest...);
    else if constexpr (Shape<First>::LANES > 1) return typename Shape<First>::Lane(first[INDEX]);
    else return first;
}

// A vector's constructor, which C++ lacks.
template <class T, class... Parts>
INLINE T make(Parts... parts) {
    using Lane = typename Shape<T>::Lane;
    constexpr int LANES = Shape<T>::LANES;
    static_assert(sizeof...(Parts) == 1 || (Shape<Parts>::LANES + ...) == LANES);
#define LANE(index) Lane(lane_of<index>(parts...))
    if constexpr (sizeof...(Parts) == 1) return convert<T>(parts...);
    else if constexpr (LANES == 2) return T{LANE(0), LANE(1)};
    else if constexpr (LANES == 3) return T{LANE(0), LANE(1), LANE(2)};
    else return T{LANE(0), LANE(1), LANE(2), LANE(3)};
#undef LANE
}

// Defines a function of scalars, and the same function of each lane of vectors.
#define LANEWISE(name, result, ...)                                                    \
    template <class T>                                                                 \
    INLINE T name##_of(T a, ##__VA_ARGS__) { return result; }                          \
    template <class V, class... Rest>                                                  \
    INLINE V name(V a, Rest... rest) {                                                 \
        using T = typename Shape<V>::Lane;                                             \
        constexpr int N = Shape<V>::LANES;                                             \
        if constexpr (N == 1) return name##_of<T>(a, rest...);                         \
        else if constexpr (N == 2) return V{AT(name, 0), AT(name, 1)};                 \
        else if constexpr (N == 3) return V{AT(name, 0), AT(name, 1), AT(name, 2)};    \
        else return V{AT(name, 0), AT(name, 1), AT(name, 2), AT(name, 3)};             \
    }
#define AT(name, index) name##_of<T>(a[index], V(rest)[index]...)
#define IS_FLOAT (__is_same(T, float) || __is_same(T, half))

LANEWISE(min, IS_FLOAT ? T(__builtin_fminf(a, b)) : b < a ? b : a, T b)
LANEWISE(max, IS_FLOAT ? T(__builtin_fmaxf(a, b)) : a < b ? b : a, T b)
LANEWISE(clamp, min(max(a, low), high), T low, T high)
LANEWISE(abs, IS_FLOAT ? T(__builtin_fabsf(a)) : a < 0 ? T(-a) : a)
LANEWISE(sign, T(a > 0) - T(a < 0))
LANEWISE(fma, __builtin_fmaf(a, b, c), T b, T c)
LANEWISE(floor, __builtin_floorf(a))
LANEWISE(ceil, __builtin_ceilf(a))
LANEWISE(trunc, __builtin_truncf(a))
LANEWISE(rint, __builtin_rintf(a))
LANEWISE(sqrt, __builtin_sqrtf(a))
LANEWISE(rsqrt, 1 / __builtin_sqrtf(a))
LANEWISE(exp, __builtin_expf(a))
LANEWISE(exp2, __builtin_exp2f(a))
LANEWISE(log, __builtin_logf(a))
LANEWISE(log2, __builtin_log2f(a))
LANEWISE(pow, __builtin_powf(a, b), T b)
LANEWISE(ldexp, __builtin_ldexpf(a, exponent), int exponent)
LANEWISE(sin, __builtin_sinf(a))
LANEWISE(cos, __builtin_cosf(a))
LANEWISE(tanh, __builtin_tanhf(a))
LANEWISE(clz, a ? __builtin_clz(a) : 32)
LANEWISE(ctz, a ? __builtin_ctz(a) : 32)
LANEWISE(popcount, __builtin_popcount(a))
LANEWISE(reverse_bits, __builtin_bitreverse32(a))
LANEWISE(extract_bits, bits ? T(uint(a) << (32 - first - bits)) >> (32 - bits) : 0, uint first, uint bits)

template <class T, class Condition>
INLINE T select(T no, Same<T> yes, Condition condition) {
    if constexpr (Shape<Condition>::LANES == 1) return condition ? yes : no;
    else return __builtin_convertvector(condition != 0, decltype(no == no)) ? yes : no;
}

INLINE bool any(bool value) { return value; }
INLINE bool all(bool value) { return value; }
template <class T, int N>
INLINE bool any(vec<T, N> lanes) { return lanes[0] || lanes[1] || lanes[N / 2] || lanes[N - 1]; }
template <class T, int N>
INLINE bool all(vec<T, N> lanes) { return !any(lanes == 0); }

template <class T, int N>
INLINE T dot(vec<T, N> a, vec<T, N> b) {
    T sum = a[0] * b[0];
    for (int lane = 1; lane < N; lane++) sum += a[lane] * b[lane];
    return sum;
}

template <class T, int COLUMNS, int ROWS>
struct matrix {
    vec<T, ROWS> columns[COLUMNS];

    matrix() = default;
    template <class... Rest>
    explicit matrix(vec<T, ROWS> first, Rest... rest) : columns{first, rest...} {}
    vec<T, ROWS>& operator[](int column) { return columns[column]; }
    const vec<T, ROWS>& operator[](int column) const { return columns[column]; }

#define COLUMNWISE(result)                                                  \
    for (int column = 0; column < COLUMNS; column++) a[column] = result;    \
    return a;
    friend matrix operator+(matrix a, matrix b) { COLUMNWISE(a[column] + b[column]) }
    friend matrix operator-(matrix a, matrix b) { COLUMNWISE(a[column] - b[column]) }
    friend matrix operator*(matrix a, T b) { COLUMNWISE(a[column] * b) }
    friend matrix operator*(T b, matrix a) { return a * b; }
    friend vec<T, ROWS> operator*(matrix a, vec<T, COLUMNS> b) {
        vec<T, ROWS> sum = a[0] * b[0];
        for (int column = 1; column < COLUMNS; column++) sum += a[column] * b[column];
        return sum;
    }
};
template <class T>
INLINE matrix<T, 4, 4> transpose(matrix<T, 4, 4> it) {
    auto row = [&](int row) { return vec<T, 4>{it[0][row], it[1][row], it[2][row], it[3][row]}; };
    return matrix<T, 4, 4>(row(0), row(1), row(2), row(3));
}
typedef matrix<float, 2, 4> float2x4;
typedef matrix<float, 4, 4> float4x4;
typedef matrix<half, 2, 4> half2x4;
typedef matrix<half, 4, 4> half4x4;

}  // namespace metal

using metal::convert, metal::make;

#define static_cast convert
#define float2(...) make<float2>(__VA_ARGS__)
#define float3(...) make<float3>(__VA_ARGS__)
#define float4(...) make<float4>(__VA_ARGS__)
#define half2(...) make<half2>(__VA_ARGS__)
#define half3(...) make<half3>(__VA_ARGS__)
#define half4(...) make<half4>(__VA_ARGS__)
#define int2(...) make<int2>(__VA_ARGS__)
#define int3(...) make<int3>(__VA_ARGS__)
#define int4(...) make<int4>(__VA_ARGS__)
#define uint2(...) make<uint2>(__VA_ARGS__)
#define uint3(...) make<uint3>(__VA_ARGS__)
#define uint4(...) make<uint4>(__VA_ARGS__)
#define short2(...) make<short2>(__VA_ARGS__)
#define short3(...) make<short3>(__VA_ARGS__)
#define short4(...) make<short4>(__VA_ARGS__)
#define ushort2(...) make<ushort2>(__VA_ARGS__)
#define ushort3(...) make<ushort3>(__VA_ARGS__)
#define ushort4(...) make<ushort4>(__VA_ARGS__)
#define bool2(...) make<bool2>(__VA_ARGS__)
#define bool3(...) make<bool3>(__VA_ARGS__)
#define bool4(...) make<bool4>(__VA_ARGS__)
#define packed_char4(...) make<packed_char4>(__VA_ARGS__)
#define packed_uchar4(...) make<packed_uchar4>(__VA_ARGS__)
