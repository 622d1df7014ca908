// Four residual streams under Sinkhorn mixing, with the arguments of `rowwise.wgsl`. A token's weights
// are `read[s]`, `write[s]` and `mix[s][d]`.

// Four logits of a row of weights, from `column` on. `vector` has the scales, and `second` the biases.
fn stream_logits(row: u32, column: u32) -> vec4<f32> {
    let scale = vectors[arguments.vector + min(column / 4u, 2u)];
    let biases = gather_vectors(arguments.second + column + vec4(0u, 1u, 2u, 3u));
    return fma(vec4(scale), arena4(row + column), biases);
}

fn sigmoid4(x: vec4<f32>) -> vec4<f32> {
    return vec4(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w));
}

fn softmax4(x: vec4<f32>) -> vec4<f32> {
    let powers = exp(max(x - max(max(x.x, x.y), max(x.z, x.w)), vec4(-200.0)));
    return powers / dot(powers, vec4(1.0));
}

fn put4(at: u32, step: u32, x: vec4<f32>) {
    arena[at] = x.x;
    arena[at + step] = x.y;
    arena[at + 2u * step] = x.z;
    arena[at + 3u * step] = x.w;
}

// A thread for each token. Bound by the chain of its divisions.
@compute @workgroup_size(THREADS)
fn weigh_streams(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(group) * THREADS + thread;
    if token >= arguments.rows {
        return;
    }
    let row = arguments.x + token * arguments.x_stride;
    let epsilon = arguments.scalar;
    put4(row, 1u, sigmoid4(stream_logits(row, 0u)) + epsilon);
    if arguments.x_stride == 4u {
        return;
    }
    put4(row + 4u, 1u, 2.0 * sigmoid4(stream_logits(row, 4u)));
    var shares: mat4x4<f32>;
    for (var source = 0u; source < 4u; source++) {
        shares[source] = softmax4(stream_logits(row, 8u + 4u * source)) + epsilon;
    }
    // Each turn normalizes across the vectors and transposes, so an odd number leaves the transpose.
    for (var turn = 1u; turn < 2u * arguments.period; turn++) {
        let sums = shares[0] + shares[1] + shares[2] + shares[3] + epsilon;
        let a = shares[0] / sums;
        let b = shares[1] / sums;
        let c = shares[2] / sums;
        let d = shares[3] / sums;
        shares = mat4x4(vec4(a.x, b.x, c.x, d.x), vec4(a.y, b.y, c.y, d.y), vec4(a.z, b.z, c.z, d.z), vec4(a.w, b.w, c.w, d.w));
    }
    for (var to = 0u; to < 4u; to++) {
        put4(row + 8u + to, 4u, shares[to]);
    }
}

// The others have a thread for each column of a token's streams, which are `width` wide.
fn across_streams(start: u32, token: u32, column: u32) -> vec4<f32> {
    return gather_arena(start + (4u * token + vec4(0u, 1u, 2u, 3u)) * arguments.width + column);
}

@compute @workgroup_size(THREADS)
fn sum_streams(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * THREADS + thread;
    let token = index / arguments.width;
    if token < arguments.rows {
        let weights = arena4(arguments.second + token * arguments.second_stride);
        arena[arguments.x + index] = chain4(weights, across_streams(arguments.first, token, index % arguments.width), 0.0);
    }
}

@compute @workgroup_size(THREADS)
fn mix_streams(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * THREADS + thread;
    let token = index / arguments.width;
    let column = index % arguments.width;
    if token >= arguments.rows {
        return;
    }
    let weights = arguments.second + token * arguments.second_stride;
    let shares = mat4x4(arena4(weights + 8u), arena4(weights + 12u), arena4(weights + 16u), arena4(weights + 20u));
    let written = arena4(weights + 4u) * arena[arguments.first + index];
    let mixed = chain_rows(shares, across_streams(arguments.x, token, column), written);
    put4(arguments.x + token * arguments.x_stride + column, arguments.width, mixed);
}
