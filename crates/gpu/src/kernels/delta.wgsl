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
    // So many of them go into the state.
    kept: u32,
    // Whether the state counts as zeros.
    fresh: u32,
    tiled: u32,
    // Whether the gate goes through SiLU, and not the sigmoid.
    silu: u32,
}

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
const KEY_QUADS = KEY_WIDTH / 4u;
// Tokens whose inputs are fetched together, so that only one in so many waits for memory.
const BLOCK = 8u;
// For each token of the block: its query and its key; its values, decay and strength.
var<workgroup> directions: array<vec4<f32>, BLOCK * 2u * KEY_QUADS>;
var<workgroup> amounts: array<f32, BLOCK * 18u>;
// Two, so that a token can write one while slower threads still read the last token's.
var<workgroup> recalled: array<f32, 2u * KEY_WIDTH>;
var<workgroup> answered: array<f32, BLOCK * KEY_WIDTH>;

fn direction(at: u32) -> mat4x4<f32> {
    return mat4x4(directions[at], directions[at + 1u], directions[at + 2u], directions[at + 3u]);
}

// Past the last token a thread loads the last again.
fn fetch_block(first: u32, group: vec3<u32>, thread: u32) {
    let head = group.y;
    let key_head = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, arguments.tiled != 0u);
    let quads = thread + KEY_WIDTH * vec4(0u, 1u, 2u, 3u);
    let tokens = min(first + quads / (2u * KEY_QUADS), vec4(arguments.tokens - 1u));
    let within = quads / KEY_QUADS % 2u * KEY_FLOATS + key_head * KEY_WIDTH + quads % KEY_QUADS * 4u;
    let at = arguments.prepared + tokens * PREPARED_FLOATS + within;
    let x = mat4x4(arena4(at.x), arena4(at.y), arena4(at.z), arena4(at.w));
    for (var index = thread; index < min(BLOCK, arguments.tokens - first) * 18u; index += KEY_WIDTH) {
        let part = index % 18u;
        let value = 2u * KEY_FLOATS + head * VALUE_WIDTH + group.x * 16u + part;
        let column = select(CHANNELS + 2u * head + part - 16u, value, part < 16u);
        amounts[index] = arena[arguments.prepared + (first + index / 18u) * PREPARED_FLOATS + column];
    }
    directions[quads.x] = x[0];
    directions[quads.y] = x[1];
    directions[quads.z] = x[2];
    directions[quads.w] = x[3];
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
    let cells_at = (TAPS - 1u) * CHANNELS + (head * KEY_WIDTH + first_key) * VALUE_WIDTH + column;
    let at = cells_at + 4u * VALUE_WIDTH * vec4(0u, 1u, 2u, 3u);
    var cells = mat4x4<f32>();
    if arguments.fresh == 0u {
        cells = mat4x4(load_cells(at.x), load_cells(at.y), load_cells(at.z), load_cells(at.w));
    }

    for (var first = 0u; first < arguments.tokens; first += BLOCK) {
        let tokens = min(BLOCK, arguments.tokens - first);
        fetch_block(first, group, thread);
        workgroupBarrier();
        for (var token = 0u; token < tokens; token++) {
            let query = direction(token * 2u * KEY_QUADS + first_key / 4u);
            let key = direction((token * 2u + 1u) * KEY_QUADS + first_key / 4u);
            let side = token % 2u * KEY_WIDTH;
            var error = amounts[token * 18u + lane];
            cells *= amounts[token * 18u + 16u];
            recalled[side + thread] = dot16(cells, key);
            workgroupBarrier();
            for (var slice = 0u; slice < SLICES; slice++) {
                error -= recalled[side + slice * 16u + lane];
            }
            let change = vec4(error * amounts[token * 18u + 17u]);
            cells = mat4x4(
                fma(key[0], change, cells[0]),
                fma(key[1], change, cells[1]),
                fma(key[2], change, cells[2]),
                fma(key[3], change, cells[3]),
            );
            answered[token * KEY_WIDTH + thread] = dot16(cells, query);
            if first + token + 1u == arguments.kept {
                store_cells(at.x, cells[0]);
                store_cells(at.y, cells[1]);
                store_cells(at.z, cells[2]);
                store_cells(at.w, cells[3]);
            }
        }
        workgroupBarrier();
        for (var token = thread / 16u; token < tokens; token += SLICES) {
            var answer = 0.0;
            for (var slice = 0u; slice < SLICES; slice++) {
                answer += answered[token * KEY_WIDTH + slice * 16u + lane];
            }
            arena[arguments.out + ((first + token) * VALUE_HEADS + head) * VALUE_WIDTH + column] = answer;
        }
    }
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
        let raw = arena[arguments.gate + head + column];
        let gate = select(1.0, raw, arguments.silu != 0u) * sigmoid(raw);
        arena[arguments.out + head + column] *= factor * vectors[arguments.norm + column] * gate;
    }
    if group.y == 0u {
        let stride = VALUE_HEADS * THREADS;
        for (var channel = group.x * THREADS + thread; channel < CHANNELS; channel += stride) {
            for (var step = 0u; step < TAPS - 1u; step++) {
                state[step * CHANNELS + channel] = windowed(step + arguments.kept, channel);
            }
        }
    }
}
