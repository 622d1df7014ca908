// What every kernel starts with. Addresses are indices into these three arrays.

// The model's scratch floats, then the back end's working floats.
@group(0) @binding(0) var<storage, read_write> arena: array<f32>;
// Picks, their weights, and the jobs that the expert products run.
@group(0) @binding(1) var<storage, read_write> control: array<u32>;
// Norm weights and other small parameters.
@group(0) @binding(2) var<storage, read> vectors: array<f32>;

// An address that is absent.
const NONE = 0xffffffffu;

fn arena4(at: u32) -> vec4<f32> {
    return vec4(arena[at], arena[at + 1u], arena[at + 2u], arena[at + 3u]);
}

// Clamped, because a shader may assume that nothing overflows.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}
