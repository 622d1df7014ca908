// The operations that make each row of a result from the same row of their inputs.

struct Arguments {
    kind: u32,
    // The rows that change.
    rows: u32,
    width: u32,
    x: u32,
    x_stride: u32,
    // Rows that are read, or NONE.
    first: u32,
    first_stride: u32,
    second: u32,
    second_stride: u32,
    // A vector, or NONE.
    vector: u32,
    // The floats of the vector or of a row of `first`, which repeat; the columns of a softmax;
    // Sinkhorn's iterations.
    period: u32,
    streams: u32,
    centered: u32,
    // A value, a scale or an epsilon.
    scalar: f32,
    gate_scale: f32,
}

// What `change` does to a float.
const REPLACE: u32 = 0u;
const ADD: u32 = 1u;
const MULTIPLY: u32 = 2u;
const SIGMOID: u32 = 3u;
const SILU: u32 = 4u;
const GELU: u32 = 5u;
const MERGE_STREAMS: u32 = 6u;
const ADD_TO_STREAMS: u32 = 7u;
const CLAMPED_SWIGLU: u32 = 8u;
const GATE: u32 = 9u;
const BLEND_PAIR: u32 = 10u;

// Workgroups in a row of the grid. Some operations need more than one row can have.
const GRID_WIDTH: u32 = 1u << 15u;

fn group_index(group: vec3<u32>) -> u32 {
    return group.y * GRID_WIDTH + group.x;
}

fn operand(row: u32, column: u32) -> f32 {
    if arguments.vector != NONE {
        return vectors[arguments.vector + column % arguments.period];
    }
    if arguments.first != NONE {
        return arena[arguments.first + row * arguments.first_stride + column % arguments.period];
    }
    return arguments.scalar;
}

fn merged_streams(row: u32, column: u32) -> f32 {
    var sum = 0.0;
    for (var stream = 0u; stream < arguments.streams; stream++) {
        let at = (row * arguments.streams + stream) * arguments.width + column;
        sum = fma(sigmoid(arena[arguments.second + at]), arena[arguments.first + at], sum);
    }
    return sum / f32(arguments.streams);
}

// A thread for each float.
@compute @workgroup_size(THREADS)
fn change(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * THREADS + thread;
    let row = index / arguments.width;
    let column = index % arguments.width;
    if row >= arguments.rows {
        return;
    }
    let at = arguments.x + row * arguments.x_stride + column;
    var x = arena[at];
    switch arguments.kind {
        case REPLACE: { x = operand(row, column); }
        case ADD: { x += operand(row, column); }
        case MULTIPLY: { x *= operand(row, column); }
        case SIGMOID: { x = sigmoid(arguments.scalar * x); }
        case SILU: { x = silu(arguments.scalar * x); }
        case GELU: { x = gelu(arguments.scalar * x); }
        case CLAMPED_SWIGLU: {
            x = silu(min(x, arguments.scalar)) * clamp(operand(row, column), -arguments.scalar, arguments.scalar);
        }
        case GATE: { x *= sigmoid(operand(row, column)); }
        case BLEND_PAIR: {
            let pair = arguments.first + 2u * row * arguments.width + column;
            let gain = capped(arena[arguments.second + row * arguments.width + column], 1.0);
            x = fma(gain, arena[pair + arguments.width], 2.0 * sigmoid(-2.0 * x) * arena[pair]);
        }
        case MERGE_STREAMS: { x = merged_streams(row, column); }
        case ADD_TO_STREAMS, default: {
            let gate = arena[arguments.second + row * arguments.streams + column / arguments.period];
            x = fma(arguments.scalar * sigmoid(arguments.gate_scale * gate), operand(row, column), x);
        }
    }
    arena[at] = x;
}

// A thread for each pair that turns. A row is the `width` pairs of one head, and a token has `streams`.
@compute @workgroup_size(THREADS)
fn rotate(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * THREADS + thread;
    let row = index / arguments.width;
    if row >= arguments.rows {
        return;
    }
    let at = arguments.x + row * arguments.x_stride + 2u * (index % arguments.width);
    let angle = arguments.first + row / arguments.streams * arguments.first_stride + index % arguments.width;
    let cosine = arena[angle];
    let sine = arena[angle + arguments.width];
    let pair = vec2(arena[at], arena[at + 1u]);
    arena[at] = fma(pair.x, cosine, -pair.y * sine);
    arena[at + 1u] = fma(pair.x, sine, pair.y * cosine);
}

// A thread for each class, which is a row here: see `spillway_ops::shortlist`. A token has `streams`
// classes and `period` columns. Bound by the latency of the loads, so sixteen are under way together.
@compute @workgroup_size(THREADS)
fn shortlist(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * THREADS + thread;
    if index >= arguments.rows {
        return;
    }
    let classes = arguments.streams;
    let row = arguments.first + index / classes * arguments.period;
    var best = vec3(LOWEST_KEY);
    var columns = vec2(0u);
    for (var first = index % classes; first < arguments.period; first += 16u * classes) {
        var loaded: array<f32, 16>;
        for (var step = 0u; step < 16u; step++) {
            // Past the end it is the first again.
            let column = first + step * classes;
            loaded[step] = arena[row + select(first, column, column < arguments.period)];
        }
        for (var step = 0u; step < 16u; step++) {
            let column = first + step * classes;
            let is_finite = (bitcast<u32>(loaded[step]) & 0x7f800000u) != 0x7f800000u;
            let key = select(LOWEST_KEY, key_of(loaded[step]), is_finite && column < arguments.period);
            columns = select(columns, vec2(column, select(column, columns.x, key > best.x)), vec2(key) > best.xy);
            best = max(best, vec3(key, min(best.x, key), select(-LOWEST_KEY, min(best.y, key), is_finite)));
        }
    }
    let entry = arguments.x + index * arguments.width;
    arena[entry] = float_of(best.x);
    arena[entry + 1u] = float_of(best.y);
    arena[entry + 2u] = float_of(best.z);
    arena[entry + 3u] = f32(columns.x);
    arena[entry + 4u] = f32(columns.y);
}

// The others have a workgroup for each row. Here a row is one of the `streams` groups of a token.
@compute @workgroup_size(THREADS)
fn normalize_groups(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group);
    if row >= arguments.rows {
        return;
    }
    let width = arguments.width;
    let source = arguments.first + row * width;
    var mean = 0.0;
    if arguments.centered != 0u {
        for (var column = thread; column < width; column += THREADS) {
            mean += arena[source + column];
        }
        mean = workgroup_sum(thread, mean) / f32(width);
    }
    var squares = 0.0;
    for (var column = thread; column < width; column += THREADS) {
        let x = arena[source + column] - mean;
        squares = fma(x, x, squares);
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(width) + arguments.scalar);
    for (var column = thread; column < width; column += THREADS) {
        var x = (arena[source + column] - mean) * factor;
        if arguments.vector != NONE {
            x *= operand(row, row % arguments.streams * width + column);
        }
        arena[arguments.x + row * width + column] = x;
    }
}

fn weighed(row: u32, column: u32) -> f32 {
    let x = arena[arguments.x + row * arguments.width + column];
    if arguments.vector == NONE {
        return x;
    }
    return x * operand(row, row % arguments.streams * arguments.width + column);
}

// A row is a group here too.
@compute @workgroup_size(THREADS)
fn clip(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group);
    if row >= arguments.rows {
        return;
    }
    var squares = 0.0;
    for (var column = thread; column < arguments.width; column += THREADS) {
        squares = fma(weighed(row, column), weighed(row, column), squares);
    }
    var factor = min(arguments.scalar / (sqrt(workgroup_sum(thread, squares)) + 1e-6), 1.0);
    if arguments.first != NONE {
        factor *= arena[arguments.first + row / arguments.streams];
    }
    for (var column = thread; column < arguments.width; column += THREADS) {
        arena[arguments.x + row * arguments.width + column] = weighed(row, column) * factor;
    }
}

// Where the lowest of some streams starts, which are bits. The last input has the highest bit.
fn stream_at(row: u32, streams: u32) -> u32 {
    let stream = firstTrailingBit(streams);
    let own = arguments.first + row * arguments.first_stride + stream * arguments.width;
    return select(own, arguments.second + row * arguments.width, stream == 31u);
}

// Each stream's score, and the factor of its norm.
var<workgroup> scored: array<vec2<f32>, 32>;

// `streams` has a bit for each that is seen, and the vector is the query.
@compute @workgroup_size(THREADS)
fn attend_streams(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group);
    if row >= arguments.rows {
        return;
    }
    let width = arguments.width;
    var top = -3.0e38;
    for (var left = arguments.streams; left != 0u; left &= left - 1u) {
        var sums = vec2(0.0);
        for (var column = thread; column < width; column += THREADS) {
            let x = arena[stream_at(row, left) + column];
            sums = fma(vec2(x), vec2(x, vectors[arguments.vector + column]), sums);
        }
        let factor = inverseSqrt(workgroup_sum(thread, sums.x) / f32(width) + 1e-6);
        let score = workgroup_sum(thread, sums.y) * factor * inverseSqrt(f32(width));
        top = max(top, score);
        if thread == 0u {
            scored[firstTrailingBit(left)] = vec2(score, factor);
        }
    }
    workgroupBarrier();
    for (var column = thread; column < width; column += THREADS) {
        var sums = vec2(0.0);
        for (var left = arguments.streams; left != 0u; left &= left - 1u) {
            let own = scored[firstTrailingBit(left)];
            sums = fma(vec2(exp(max(own.x - top, -200.0))), vec2(own.y * arena[stream_at(row, left) + column], 1.0), sums);
        }
        arena[arguments.x + row * arguments.x_stride + column] = sums.x / sums.y;
    }
}

var<workgroup> top_key: atomic<i32>;

@compute @workgroup_size(THREADS)
fn softmax(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if group_index(group) >= arguments.rows {
        return;
    }
    let row = arguments.x + group_index(group) * arguments.width;
    var key = LOWEST_KEY;
    if thread == 0u {
        atomicStore(&top_key, key);
    }
    for (var column = thread; column < arguments.period; column += THREADS) {
        key = max(key, key_of(arena[row + column]));
    }
    workgroupBarrier();
    atomicMax(&top_key, key);
    workgroupBarrier();
    let top = float_of(atomicLoad(&top_key));
    var sum = 0.0;
    for (var column = thread; column < arguments.period; column += THREADS) {
        sum += exp(max(arena[row + column] - top, -200.0));
    }
    let factor = 1.0 / workgroup_sum(thread, sum);
    for (var column = thread; column < arguments.width; column += THREADS) {
        var share = 0.0;
        if column < arguments.period {
            share = exp(max(arena[row + column] - top, -200.0)) * factor;
        }
        arena[row + column] = share;
    }
}

// A row is one stream, of `period` floats, and has one float of result.
@compute @workgroup_size(THREADS)
fn match_streams(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(group);
    if row >= arguments.rows {
        return;
    }
    var sum = 0.0;
    for (var column = thread; column < arguments.period; column += THREADS) {
        let at = row * arguments.period + column;
        sum = fma(arena[arguments.first + at], arena[arguments.second + at], sum);
    }
    let matched = workgroup_sum(thread, sum) * inverseSqrt(f32(arguments.period));
    if thread == 0u {
        arena[arguments.x + row] = sign(matched) * sqrt(max(abs(matched), 1e-6));
    }
}
