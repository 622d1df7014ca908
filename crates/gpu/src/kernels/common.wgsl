// What every kernel starts with. Addresses are indices into these arrays.

// The model's scratch floats, then the back end's working floats.
@group(0) @binding(0) var<storage, read_write> arena: array<f32>;
// Codebooks; picks, their weights, and the jobs that the expert products run.
@group(0) @binding(1) var<storage, read_write> control: array<u32>;
// The inputs of the tiled integer products, three elements for a run.
@group(0) @binding(2) var<storage, read_write> rounded: array<vec4<u32>>;
// Norm weights and other small parameters.
@group(0) @binding(3) var<storage, read> vectors: array<f32>;

// Each kernel declares its own. `build.rs` writes the Rust for them, and for constants with a type.
var<immediate> arguments: Arguments;

// An address that is absent.
const NONE = 0xffffffffu;

fn gather_arena(at: vec4<u32>) -> vec4<f32> {
    return vec4(arena[at.x], arena[at.y], arena[at.z], arena[at.w]);
}

fn gather_vectors(at: vec4<u32>) -> vec4<f32> {
    return vec4(vectors[at.x], vectors[at.y], vectors[at.z], vectors[at.w]);
}

fn arena4(at: u32) -> vec4<f32> {
    return gather_arena(at + vec4(0u, 1u, 2u, 3u));
}

// Clamped, because a shader may assume that nothing overflows.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

// `cap * tanh(x / cap)`. A shader's own `tanh` may overflow.
fn capped(x: f32, cap: f32) -> f32 {
    return fma(2.0 * cap, sigmoid(2.0 * x / cap), -cap);
}

// A shader's logarithm is coarse near one, so small arguments take the series.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * fma(small, fma(small, fma(small, -0.25, 1.0 / 3.0), -0.5), 1.0);
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.03);
}

fn gelu(x: f32) -> f32 {
    let near = clamp(x, -100.0, 100.0);
    return x * sigmoid(1.5957691 * near * fma(0.044715 * near, near, 1.0));
}

fn apply_swiglu(gate: u32, up: u32) {
    arena[gate] = silu(arena[gate]) * arena[up];
}

const LOWEST_KEY = -0x7f7fffff;

// An integer in the order of the floats, made from their bits because a shader may assume that no
// float is NaN. Both zeros are zero; NaN and minus infinity are the lowest finite float.
fn key_of(x: f32) -> i32 {
    let bits = bitcast<i32>(x);
    let magnitude = bits & 0x7fffffff;
    let finite = min(magnitude, -LOWEST_KEY);
    return select(finite, -finite, bits < 0 || magnitude > 0x7f800000);
}

fn float_of(key: i32) -> f32 {
    let magnitude = bitcast<f32>(abs(key));
    return select(magnitude, -magnitude, key < 0);
}

// Four f16.
fn unpack4(pairs: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
}

// Few GPUs convert integers quickly. Under an exponent, a signed byte is an f16 of so much more.
const RAISE = 1152.0;

// The even bytes as a pair of those, and the odd ones.
fn raised_pairs(bytes: u32) -> vec2<u32> {
    return (vec2(bytes, bytes >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x64806480u);
}

fn raised_bytes(bytes: u32) -> vec4<f32> {
    return unpack4(raised_pairs(bytes)).xzyw;
}

// Adding 1.5 * 2^23 leaves the nearest whole number in a float's low bits.
fn round4(x: vec4<f32>, factor: f32) -> u32 {
    return pack4xU8(bitcast<vec4<u32>>(fma(x, vec4(factor), vec4(12582912.0))) & vec4(255u));
}

// Four links of a chain of fused multiply-adds.
fn chain4(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// Four links of four chains; each column of `w` has one factor of each.
fn chain_rows(w: mat4x4<f32>, x: vec4<f32>, sums: vec4<f32>) -> vec4<f32> {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sums))));
}
