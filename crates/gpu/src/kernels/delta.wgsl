// The gated delta rule in three steps. Only `recur` goes token by token; its latency bounds prefill.

struct Arguments {
    out: u32,
    mixed: u32,
    gate: u32,
    alpha: u32,
    beta: u32,
    // For each token: queries, keys and values, then each head's decay and strength.
    prepared: u32,
    convolution: u32,
    decay_rate: u32,
    decay_bias: u32,
    norm: u32,
    epsilon: f32,
    tokens: u32,
    // Whether the state counts as zeros.
    fresh: u32,
    tiled: u32,
}
var<immediate> arguments: Arguments;

// The convolution's inputs, oldest token first; then the matrices as [head][key][value].
@group(1) @binding(0) var<storage, read_write> state: array<f32>;

const THREADS = 128u;
const KEY_FLOATS = KEY_HEADS * KEY_WIDTH;
const CHANNELS = 2u * KEY_FLOATS + VALUE_HEADS * VALUE_WIDTH;
const PREPARED_FLOATS = CHANNELS + 2u * VALUE_HEADS;

// An input of the convolution, where the history comes before the call's tokens.
fn windowed(step: u32, channel: u32) -> f32 {
    if step >= TAPS - 1u {
        return arena[arguments.mixed + (step - (TAPS - 1u)) * CHANNELS + channel];
    }
    return select(state[step * CHANNELS + channel], 0.0, arguments.fresh != 0u);
}

fn convolve(token: u32, channel: u32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < TAPS; tap++) {
        let weight = vectors[arguments.convolution + channel * TAPS + tap];
        sum = fma(weight, windowed(token + tap, channel), sum);
    }
    return silu(sum);
}

// A shader's logarithm is coarse near one, so small arguments take the series.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * fma(small, fma(small, fma(small, -0.25, 1.0 / 3.0), -0.5), 1.0);
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.03);
}

// A workgroup for each query, key or value head of each token. A head is at most 256 wide.
@compute @workgroup_size(THREADS)
fn prepare(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = group.y;
    let is_value = group.x >= 2u * KEY_HEADS;
    let value_head = group.x - 2u * KEY_HEADS;
    let width = select(KEY_WIDTH, VALUE_WIDTH, is_value);
    let first = select(group.x * KEY_WIDTH, 2u * KEY_FLOATS + value_head * VALUE_WIDTH, is_value);
    var x = vec2(0.0);
    if thread < width {
        x.x = convolve(token, first + thread);
    }
    if thread + THREADS < width {
        x.y = convolve(token, first + thread + THREADS);
    }
    let squares = workgroup_sum(thread, fma(x.x, x.x, x.y * x.y));
    if !is_value {
        x *= inverseSqrt((squares + 1e-6) * select(1.0, f32(KEY_WIDTH), group.x < KEY_HEADS));
    }
    let row = arguments.prepared + token * PREPARED_FLOATS;
    if thread < width {
        arena[row + first + thread] = x.x;
    }
    if thread + THREADS < width {
        arena[row + first + thread + THREADS] = x.y;
    }
    if is_value && thread == 0u {
        let at = token * VALUE_HEADS + value_head;
        let step = softplus(arena[arguments.alpha + at] + vectors[arguments.decay_bias + value_head]);
        let factors = row + CHANNELS + 2u * value_head;
        arena[factors] = exp(vectors[arguments.decay_rate + value_head] * step);
        arena[factors + 1u] = sigmoid(arena[arguments.beta + at]);
    }
}

const SLICES = KEY_WIDTH / 16u;
var<workgroup> recalled: array<f32, KEY_WIDTH>;
var<workgroup> answered: array<f32, KEY_WIDTH>;

fn arena16(at: u32) -> mat4x4<f32> {
    return mat4x4(arena4(at), arena4(at + 4u), arena4(at + 8u), arena4(at + 12u));
}

fn dot16(a: mat4x4<f32>, b: mat4x4<f32>) -> f32 {
    let sums = fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], a[0] * b[0])));
    return (sums.x + sums.y) + (sums.z + sums.w);
}

fn load_cells(at: u32) -> vec4<f32> {
    let cells = at + VALUE_WIDTH * vec4(0u, 1u, 2u, 3u);
    return vec4(state[cells.x], state[cells.y], state[cells.z], state[cells.w]);
}

fn store_cells(at: u32, cells: vec4<f32>) {
    state[at] = cells.x;
    state[at + VALUE_WIDTH] = cells.y;
    state[at + 2u * VALUE_WIDTH] = cells.z;
    state[at + 3u * VALUE_WIDTH] = cells.w;
}

// A workgroup has sixteen columns of one head's matrix, and a thread keeps sixteen cells of one
// column in registers through all tokens.
@compute @workgroup_size(KEY_WIDTH)
fn recur(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = group.y;
    let lane = thread % 16u;
    let column = group.x * 16u + lane;
    let first_key = thread - lane;
    let key_head = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, arguments.tiled != 0u);
    let cells_at = (TAPS - 1u) * CHANNELS + (head * KEY_WIDTH + first_key) * VALUE_WIDTH + column;
    let at = cells_at + 4u * VALUE_WIDTH * vec4(0u, 1u, 2u, 3u);
    var cells = mat4x4<f32>();
    if arguments.fresh == 0u {
        cells = mat4x4(load_cells(at.x), load_cells(at.y), load_cells(at.z), load_cells(at.w));
    }

    for (var token = 0u; token < arguments.tokens; token++) {
        let row = arguments.prepared + token * PREPARED_FLOATS;
        let query = arena16(row + key_head * KEY_WIDTH + first_key);
        let key = arena16(row + KEY_FLOATS + key_head * KEY_WIDTH + first_key);
        let value = arena[row + 2u * KEY_FLOATS + head * VALUE_WIDTH + column];
        let decay = arena[row + CHANNELS + 2u * head];
        let strength = arena[row + CHANNELS + 2u * head + 1u];

        cells *= decay;
        recalled[thread] = dot16(cells, key);
        workgroupBarrier();
        var error = value;
        for (var slice = 0u; slice < SLICES; slice++) {
            error -= recalled[slice * 16u + lane];
        }
        let change = vec4(error * strength);
        cells = mat4x4(
            fma(key[0], change, cells[0]),
            fma(key[1], change, cells[1]),
            fma(key[2], change, cells[2]),
            fma(key[3], change, cells[3]),
        );
        answered[thread] = dot16(cells, query);
        workgroupBarrier();
        if thread < 16u {
            var answer = 0.0;
            for (var slice = 0u; slice < SLICES; slice++) {
                answer += answered[slice * 16u + lane];
            }
            arena[arguments.out + (token * VALUE_HEADS + head) * VALUE_WIDTH + column] = answer;
        }
    }

    store_cells(at.x, cells[0]);
    store_cells(at.y, cells[1]);
    store_cells(at.z, cells[2]);
    store_cells(at.w, cells[3]);
}

// A workgroup norms and gates one head of one token. The first token's also move the history on.
@compute @workgroup_size(THREADS)
fn finish(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = (group.y * VALUE_HEADS + group.x) * VALUE_WIDTH;
    var squares = 0.0;
    for (var column = thread; column < VALUE_WIDTH; column += THREADS) {
        let x = arena[arguments.out + head + column];
        squares = fma(x, x, squares);
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(VALUE_WIDTH) + arguments.epsilon);
    for (var column = thread; column < VALUE_WIDTH; column += THREADS) {
        let gate = silu(arena[arguments.gate + head + column]);
        arena[arguments.out + head + column] *= factor * vectors[arguments.norm + column] * gate;
    }
    if group.y == 0u {
        let stride = VALUE_HEADS * THREADS;
        for (var channel = group.x * THREADS + thread; channel < CHANNELS; channel += stride) {
            for (var step = 0u; step < TAPS - 1u; step++) {
                state[step * CHANNELS + channel] = windowed(step + arguments.tokens, channel);
            }
        }
    }
}
