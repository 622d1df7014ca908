// The gated delta rule in two steps. `recur` goes token by token, and its latency bounds prefill.

struct Arguments {
    out: u32,
    mixed: u32,
    gate: u32,
    alpha: u32,
    beta: u32,
    convolution: u32,
    decay_rate: u32,
    decay_bias: u32,
    decay_floor: f32,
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

// The convolution's inputs, oldest token first; then the matrices as [head][value][key].
@group(1) @binding(0) var<storage, read_write> state: array<vec4<f32>>;

const KEY_FLOATS = KEY_HEADS * KEY_WIDTH;
const CHANNELS = 2u * KEY_FLOATS + VALUE_HEADS * VALUE_WIDTH;
const HISTORY = TAPS - 1u;

// The values of one workgroup of `recur`. Eight threads share the keys of each.
const COLUMNS: u32 = 32u;
// The quads of a key that a thread has, with zeros past the key's end.
const QUADS = (KEY_WIDTH + 31u) / 32u;
const PADDED = 32u * QUADS;
// Tokens that are convolved together. Their inputs are fetched while the block before them runs.
const BLOCK = 8u;
// The channels of a query and a key that each thread convolves.
const OWN_CHANNELS = (2u * PADDED + THREADS - 1u) / THREADS;

// For each token of the block: its query and its key, before their norms; and its values.
var<workgroup> directions: array<f32, BLOCK * 2u * PADDED>;
var<workgroup> values: array<f32, BLOCK * COLUMNS>;
var<workgroup> answers: array<f32, BLOCK * COLUMNS>;
// Its decay and its strength; and those with the factors of the norms.
var<workgroup> rates: array<vec2<f32>, BLOCK>;
// With BY_CHANNEL, the decay of each element of its key. The head's decay is then one.
var<workgroup> decays: array<f32, BY_CHANNEL * (BLOCK * PADDED - 1u) + 1u>;
var<workgroup> steps: array<Step, BLOCK>;

struct Step {
    @align(16) decay: f32,
    strength: f32,
    // What multiplies the products of the matrix with the key and with the query.
    recall: f32,
    answer: f32,
    // The product of those two, for the query's norm.
    overlap: f32,
}

// An input of the convolution, where the history comes before the call's tokens. Past the last
// token it is the last again.
fn windowed(step: u32, channel: u32, may_be_history: bool) -> f32 {
    let token = min(max(step, HISTORY) - HISTORY, arguments.tokens - 1u);
    let input = arena[arguments.mixed + token * CHANNELS + channel];
    if !may_be_history {
        return input;
    }
    // Without a branch, so that all of a thread's loads are under way together.
    let stored = state[(min(step, HISTORY - 1u) * CHANNELS + channel) / 4u];
    let pair = select(stored.xy, stored.zw, (channel & 2u) != 0u);
    let history = select(select(pair.x, pair.y, (channel & 1u) != 0u), 0.0, arguments.fresh != 0u);
    return select(history, input, step >= HISTORY);
}

// What a thread convolves: the channels of directions for every token of a block, and one value.
struct Channels {
    directions: array<u32, OWN_CHANNELS>,
    value: u32,
    // Their weights, and the head's rate and bias of decay.
    direction_taps: array<array<f32, TAPS>, OWN_CHANNELS>,
    value_taps: array<f32, TAPS>,
    decay: vec2<f32>,
}

struct Fetched {
    directions: array<array<f32, HISTORY + BLOCK>, OWN_CHANNELS>,
    value: array<f32, TAPS>,
    alpha: f32,
    beta: f32,
}

fn find_channels(group: vec3<u32>, thread: u32) -> Channels {
    let key_head = select(group.y / (VALUE_HEADS / KEY_HEADS), group.y % KEY_HEADS, arguments.tiled != 0u);
    var channels: Channels;
    for (var own = 0u; own < OWN_CHANNELS; own++) {
        let index = own * THREADS + thread;
        channels.directions[own] = index / PADDED % 2u * KEY_FLOATS + key_head * KEY_WIDTH + min(index % PADDED, KEY_WIDTH - 1u);
    }
    let column = min(group.x * COLUMNS + thread % COLUMNS, VALUE_WIDTH - 1u);
    channels.value = 2u * KEY_FLOATS + group.y * VALUE_WIDTH + column;
    for (var tap = 0u; tap < TAPS; tap++) {
        for (var own = 0u; own < OWN_CHANNELS; own++) {
            channels.direction_taps[own][tap] = vectors[arguments.convolution + channels.directions[own] * TAPS + tap];
        }
        channels.value_taps[tap] = vectors[arguments.convolution + channels.value * TAPS + tap];
    }
    channels.decay = vec2(vectors[arguments.decay_rate + group.y], vectors[arguments.decay_bias + group.y]);
    return channels;
}

fn fetch(channels: Channels, first: u32, is_first: bool, head: u32, thread: u32) -> Fetched {
    var inputs: Fetched;
    for (var own = 0u; own < OWN_CHANNELS; own++) {
        for (var step = 0u; step < HISTORY + BLOCK; step++) {
            inputs.directions[own][step] = windowed(first + step, channels.directions[own], is_first && step < HISTORY);
        }
    }
    let token = first + thread / COLUMNS;
    for (var tap = 0u; tap < TAPS; tap++) {
        inputs.value[tap] = windowed(token + tap, channels.value, is_first);
    }
    let at = min(token, arguments.tokens - 1u) * VALUE_HEADS + head;
    inputs.alpha = arena[arguments.alpha + at];
    inputs.beta = arena[arguments.beta + at];
    return inputs;
}

fn convolve(channels: Channels, inputs: Fetched, thread: u32) {
    for (var own = 0u; own < OWN_CHANNELS; own++) {
        var sums: array<f32, BLOCK>;
        for (var tap = 0u; tap < TAPS; tap++) {
            let weight = channels.direction_taps[own][tap];
            for (var token = 0u; token < BLOCK; token++) {
                sums[token] = fma(weight, inputs.directions[own][token + tap], sums[token]);
            }
        }
        let index = own * THREADS + thread;
        if index < 2u * PADDED {
            for (var token = 0u; token < BLOCK; token++) {
                directions[token * 2u * PADDED + index] = select(0.0, silu(sums[token]), index % PADDED < KEY_WIDTH);
            }
        }
    }
    var sum = 0.0;
    for (var tap = 0u; tap < TAPS; tap++) {
        sum = fma(channels.value_taps[tap], inputs.value[tap], sum);
    }
    values[thread] = silu(sum);
    if thread % COLUMNS == 0u {
        let step = softplus(inputs.alpha + channels.decay.y);
        rates[thread / COLUMNS] = vec2(select(exp(channels.decay.x * step), 1.0, BY_CHANNEL != 0u), sigmoid(inputs.beta));
    }
}

fn find_decays(rate: f32, first: u32, head: u32, thread: u32) {
    for (var index = thread; index < BLOCK * PADDED; index += THREADS) {
        let token = min(first + index / PADDED, arguments.tokens - 1u);
        let channel = head * KEY_WIDTH + min(index % PADDED, KEY_WIDTH - 1u);
        let step = arena[arguments.alpha + token * VALUE_HEADS * KEY_WIDTH + channel] + vectors[arguments.decay_bias + channel];
        decays[index] = exp(arguments.decay_floor * sigmoid(-rate * step));
    }
}

alias Slice = array<vec4<f32>, QUADS>;

// A token's query is line `2 * token`, and its key the next.
fn direction(line: u32, thread: u32) -> Slice {
    var slice: Slice;
    for (var quad = 0u; quad < QUADS; quad++) {
        let at = line * PADDED + 32u * quad + 4u * slice_of(thread);
        slice[quad] = vec4(directions[at], directions[at + 1u], directions[at + 2u], directions[at + 3u]);
    }
    return slice;
}

fn whole_dot(a: Slice, b: Slice, thread: u32) -> f32 {
    var sums = a[0] * b[0];
    for (var quad = 1u; quad < QUADS; quad++) {
        sums = fma(a[quad], b[quad], sums);
    }
    return sum_slices((sums.x + sums.y) + (sums.z + sums.w), thread);
}

fn find_steps(thread: u32) {
    let token = eight_of(thread) % BLOCK;
    let query = direction(2u * token, thread);
    let key = direction(2u * token + 1u, thread);
    let squares = vec2(whole_dot(query, query, thread), whole_dot(key, key, thread)) + 1e-6;
    let factors = inverseSqrt(squares * vec2(f32(KEY_WIDTH), 1.0));
    let both = whole_dot(query, key, thread);
    if slice_of(thread) == 0u && eight_of(thread) < BLOCK {
        let rate = rates[token];
        steps[token] = Step(rate.x, rate.y * factors.y, -rate.x * factors.y, rate.x * factors.x, both * factors.x);
    }
}

// Takes a thread's cells through one token of the block.
fn advance(cells: ptr<function, Slice>, token: u32, thread: u32) {
    let key = direction(2u * token + 1u, thread);
    let step = steps[token];
    let at = token * COLUMNS + eight_of(thread);
    if BY_CHANNEL != 0u {
        for (var quad = 0u; quad < QUADS; quad++) {
            let start = token * PADDED + 32u * quad + 4u * slice_of(thread);
            let factors = vec4(decays[start], decays[start + 1u], decays[start + 2u], decays[start + 3u]);
            // Adds a zero that the compiler cannot know: it may reorder products, but not a fused multiply-add.
            (*cells)[quad] = fma((*cells)[quad], factors, vec4(step.decay - 1.0));
        }
    }
    // Both come from the matrix as it was, so that neither waits for the other.
    let recalled = whole_dot(*cells, key, thread);
    let answered = whole_dot(*cells, direction(2u * token, thread), thread);
    let change = fma(step.recall, recalled, values[at]) * step.strength;
    for (var quad = 0u; quad < QUADS; quad++) {
        (*cells)[quad] = fma(key[quad], vec4(change), (*cells)[quad] * step.decay);
    }
    if slice_of(thread) == 0u {
        answers[at] = fma(change, step.overlap, answered * step.answer);
    }
}

// A workgroup has COLUMNS values of one head, and convolves what they need. Each value's row of the
// matrix evolves by itself, in the registers of eight threads.
@compute @workgroup_size(THREADS)
fn recur(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = group.y;
    let column = group.x * COLUMNS + eight_of(thread);
    let stored = (HISTORY * CHANNELS + (head * VALUE_WIDTH + column) * KEY_WIDTH) / 4u + slice_of(thread);
    // The quads that it has in the state.
    let quads = select(0u, (KEY_WIDTH / 4u + 7u - slice_of(thread)) / 8u, column < VALUE_WIDTH);
    var cells: Slice;
    for (var quad = 0u; quad < QUADS; quad++) {
        if arguments.fresh == 0u && quad < quads {
            cells[quad] = state[stored + 8u * quad];
        }
    }

    let channels = find_channels(group, thread);
    var inputs: Fetched;
    for (var first = 0u; first < arguments.tokens;) {
        // A block ends where the state is stored.
        let tokens = min(BLOCK, select(arguments.tokens, arguments.kept, first < arguments.kept) - first);
        if first < HISTORY {
            inputs = fetch(channels, first, true, head, thread);
        }
        convolve(channels, inputs, thread);
        if BY_CHANNEL != 0u {
            find_decays(channels.decay.x, first, head, thread);
        }
        workgroupBarrier();
        inputs = fetch(channels, first + tokens, false, head, thread);
        find_steps(thread);
        workgroupBarrier();
        // With a constant count the compiler unrolls it, and loads a token ahead.
        if tokens == BLOCK {
            for (var token = 0u; token < BLOCK; token++) {
                advance(&cells, token, thread);
            }
        } else {
            for (var token = 0u; token < tokens; token++) {
                advance(&cells, token, thread);
            }
        }
        workgroupBarrier();
        let answered = group.x * COLUMNS + thread % COLUMNS;
        if thread / COLUMNS < tokens && answered < VALUE_WIDTH {
            let at = ((first + thread / COLUMNS) * VALUE_HEADS + head) * VALUE_WIDTH + answered;
            arena[arguments.out + at] = answers[thread];
        }
        first += tokens;
        if first == arguments.kept {
            for (var quad = 0u; quad < QUADS; quad++) {
                if quad < quads {
                    state[stored + 8u * quad] = cells[quad];
                }
            }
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
        for (var quad = group.x * THREADS + thread; quad < CHANNELS / 4u; quad += stride) {
            var history: array<vec4<f32>, HISTORY>;
            for (var step = 0u; step < HISTORY; step++) {
                for (var part = 0u; part < 4u; part++) {
                    history[step][part] = windowed(step + arguments.kept, 4u * quad + part, true);
                }
            }
            for (var step = 0u; step < HISTORY; step++) {
                state[step * (CHANNELS / 4u) + quad] = history[step];
            }
        }
    }
}
