// `spillway_ops::Pooling`. Each kernel has a thread for each column, and a row of the grid for each token.

struct Arguments {
    out: u32,
    width: u32,
    values: u32,
    gates: u32,
    inputs: u32,
    // A vector, or NONE.
    bias: u32,
    position: u32,
    group_positions: u32,
    ring_rows: u32,
    // The first token that stays in the ring.
    first_kept: u32,
}

// For each of the latest positions, its values and then its gates.
@group(1) @binding(0) var<storage, read_write> state: array<f32>;

fn ring_row(position: u32) -> u32 {
    return position % arguments.ring_rows * 2u * arguments.inputs;
}

// A position's value, and its gate with the bias, in a group that ends before `end`.
fn pooled_pair(position: u32, end: u32, own_column: u32) -> vec2<f32> {
    let is_own = position >= end - arguments.group_positions;
    let column = own_column + select(0u, arguments.inputs - arguments.width, is_own);
    var pair: vec2<f32>;
    if position < arguments.position {
        let at = ring_row(position) + column;
        pair = vec2(state[at], state[at + arguments.inputs]);
    } else {
        let at = (position - arguments.position) * arguments.inputs + column;
        pair = vec2(arena[arguments.values + at], arena[arguments.gates + at]);
    }
    if arguments.bias != NONE {
        pair.y += vectors[arguments.bias + position % arguments.group_positions * arguments.inputs + column];
    }
    return pair;
}

@compute @workgroup_size(THREADS)
fn pool_groups(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arguments.width {
        return;
    }
    let out = arguments.out + id.y * arguments.width + id.x;
    let end = arguments.position + id.y + 1u;
    if end % arguments.group_positions != 0u {
        arena[out] = 0.0;
        return;
    }
    let start = end - min(end, arguments.group_positions * (arguments.inputs / arguments.width));
    let first = pooled_pair(start, end, id.x);
    var top = first.y;
    // The weighted sum of the values, and the sum of the weights.
    var sums = vec2(first.x, 1.0);
    for (var position = start + 1u; position < end; position++) {
        let pair = pooled_pair(position, end, id.x);
        let higher = max(top, pair.y);
        let factors = exp(max(vec2(top, pair.y) - higher, vec2(-200.0)));
        sums = fma(sums, factors.xx, vec2(pair.x, 1.0) * factors.y);
        top = higher;
    }
    arena[out] = sums.x / sums.y;
}

@compute @workgroup_size(THREADS)
fn keep_pooled(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arguments.inputs {
        return;
    }
    let token = arguments.first_kept + id.y;
    let at = ring_row(arguments.position + token) + id.x;
    state[at] = arena[arguments.values + token * arguments.inputs + id.x];
    state[at + arguments.inputs] = arena[arguments.gates + token * arguments.inputs + id.x];
}
