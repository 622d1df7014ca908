// What an expert needs besides products, in operations that a CPU rounds alike. The card's own
// exponential and division are approximations that only it has. `crates/twin` has the same formulas.
#pragma once
#include "common.cuh"

// Adding it rounds a small float to an integer, which is then in the sum's lowest bits.
constexpr float ORIGIN = 12582912.0f;

// For a positive `x` between 2^-126 and 2^125: Newton's method, from a guess within an eighth.
DEVICE float reciprocal(float x) {
    float guess = __uint_as_float(0x7ef311c7 - __float_as_uint(x));
#pragma unroll
    for (int step = 0; step < 3; step++) guess = fmaf(guess, fmaf(-x, guess, 1.0f), guess);
    return guess;
}

// The exponential is a power of two times a Taylor series. A NaN is lost, so `x` must be a factor too.
DEVICE float portable_sigmoid(float x) {
    constexpr float LOG2_E = 1.44269504f;
    x = fminf(fmaxf(-x, -86.0f), 86.0f);
    float twos = fmaf(x, LOG2_E, ORIGIN), rest = fmaf(x, LOG2_E, ORIGIN - twos);
    float power = fmaf(fmaf(fmaf(0.0001540353f, rest, 0.0013333558f), rest, 0.009618129f), rest, 0.05550411f);
    power = fmaf(fmaf(fmaf(power, rest, 0.2402265f), rest, 0.69314718f), rest, 1.0f);
    return reciprocal(1.0f + __uint_as_float(__float_as_uint(power) + (__float_as_uint(twos) << 23)));
}

// `cap * tanh(x / cap)`. The product with zero keeps a NaN.
DEVICE float portable_cap(float x, float cap) {
    return fmaf(cap + cap, portable_sigmoid(2.0f * x * reciprocal(cap)), fmaf(x, 0.0f, -cap));
}
