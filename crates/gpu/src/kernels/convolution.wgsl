// A causal convolution of each channel by itself. A thread takes one channel through all the tokens.

struct Arguments {
    out: u32,
    input: u32,
    width: u32,
    tokens: u32,
    // So many of them go into the state.
    kept: u32,
    weights: u32,
    taps: u32,
    dilation: u32,
    // Whether the state counts as zeros.
    fresh: u32,
}

// The last inputs, oldest token first.
@group(1) @binding(0) var<storage, read_write> state: array<f32>;

fn history_rows() -> u32 {
    return (arguments.taps - 1u) * arguments.dilation;
}

// An input, where the history comes before the call's tokens.
fn windowed(row: u32, channel: u32) -> f32 {
    if row >= history_rows() {
        return arena[arguments.input + (row - history_rows()) * arguments.width + channel];
    }
    return select(state[row * arguments.width + channel], 0.0, arguments.fresh != 0u);
}

@compute @workgroup_size(THREADS)
fn convolve(@builtin(global_invocation_id) id: vec3<u32>) {
    let channel = id.x;
    if channel >= arguments.width {
        return;
    }
    for (var token = 0u; token < arguments.tokens; token++) {
        var sum = 0.0;
        for (var tap = 0u; tap < arguments.taps; tap++) {
            let weight = vectors[arguments.weights + channel * arguments.taps + tap];
            sum = fma(weight, windowed(token + tap * arguments.dilation, channel), sum);
        }
        arena[arguments.out + token * arguments.width + channel] = silu(sum);
    }
    for (var row = 0u; row < history_rows(); row++) {
        state[row * arguments.width + channel] = windowed(row + arguments.kept, channel);
    }
}
