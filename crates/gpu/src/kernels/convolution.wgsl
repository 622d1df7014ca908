// A causal convolution of each channel by itself. A thread takes one channel through a run of tokens, as
// long as the history. Only the first run reaches back into that, so its thread also moves the history on.

struct Arguments {
    out: u32,
    input: u32,
    width: u32,
    tokens: u32,
    // So many of them go into the state.
    kept: u32,
    weights: u32,
    own_weights: u32,
    groups: u32,
    taps: u32,
    dilation: u32,
    // Whether the state counts as zeros.
    fresh: u32,
    // Without a residual, it ends in SiLU.
    residual: u32,
    adds: u32,
    scale: f32,
    // 1.0, which the compiler cannot know: it may reorder a sum, but not a fused multiply-add.
    one: f32,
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
    let group = channel * arguments.groups / arguments.width;
    for (var token = id.y * history_rows(); token < min(arguments.tokens, (id.y + 1u) * history_rows()); token++) {
        var sum = 0.0;
        var input = 0.0;
        for (var tap = 0u; tap < arguments.taps; tap++) {
            var weight = vectors[arguments.weights + tap * arguments.width + channel];
            if arguments.groups > 0u {
                weight += arena[arguments.own_weights + (token * arguments.groups + group + 1u) * arguments.taps - 1u - tap];
            }
            input = windowed(token + tap * arguments.dilation, channel);
            sum = fma(weight, input, sum);
        }
        let at = arguments.out + token * arguments.width + channel;
        if arguments.residual == 0u {
            arena[at] = silu(sum);
        } else {
            arena[at] = fma(arguments.scale, fma(input, arguments.one, sum), select(0.0, arena[at], arguments.adds != 0u));
        }
    }
    if id.y > 0u {
        return;
    }
    for (var row = 0u; row < history_rows(); row++) {
        state[row * arguments.width + channel] = windowed(row + arguments.kept, channel);
    }
}
