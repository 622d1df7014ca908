// One span of attention in `f32`, bound by its multiplications. It takes only one token.

// [head][half of a chunk][chunk].
var<workgroup> queries: array<vec4<f32>, TEAM * 2u * CHUNKS>;
// Scores, and then weights.
var<workgroup> scores: array<array<f32, TEAM>, SPAN>;

fn chain8(a: mat2x4<f32>, b: mat2x4<f32>, sum: f32) -> f32 {
    return chain4(a[1], b[1], chain4(a[0], b[0], sum));
}

// Eight threads take four positions from `first` on, every eighth chunk each.
fn score(first: u32, thread: u32) {
    let rows = vec4(keys[first], keys[first + 1u], keys[first + 2u], keys[first + 3u]);
    var sums: array<vec4<f32>, TEAM>;
    for (var step = 0u; step < (CHUNKS + 7u) / 8u; step++) {
        let chunk = step * 8u + slice_of(thread);
        if CHUNKS % 8u == 0u || chunk < CHUNKS {
            let a = floats_of(state[rows.x + chunk]);
            let b = floats_of(state[rows.y + chunk]);
            let c = floats_of(state[rows.z + chunk]);
            let d = floats_of(state[rows.w + chunk]);
            for (var head = 0u; head < TEAM; head++) {
                let q = mat2x4(queries[2u * head * CHUNKS + chunk], queries[(2u * head + 1u) * CHUNKS + chunk]);
                let sum = sums[head];
                sums[head] = vec4(chain8(q, a, sum.x), chain8(q, b, sum.y), chain8(q, c, sum.z), chain8(q, d, sum.w));
            }
        }
    }
    for (var head = 0u; head < TEAM; head++) {
        let even = sum_apart(sums[head].x, sums[head].z, thread, 2u);
        let odd = sum_apart(sums[head].y, sums[head].w, thread, 2u);
        let sum = sum_two(sum_apart(even, odd, thread, 4u), thread, 8u);
        if (thread & 8u) == 0u {
            scores[first + (thread & 2u) + (thread & 4u) / 4u][head] = sum;
        }
    }
}

// Half of the positions that a thread softens.
fn softened(half: u32, thread: u32) -> vec4<u32> {
    return half * 64u + thread % 16u + vec4(0u, 16u, 32u, 48u);
}

fn scales_of(position: u32) -> vec2<f32> {
    return select(vec2(1.0), scales[position * u32(IN_BYTES)], IN_BYTES);
}

fn get_scores(token: u32, half: u32, thread: u32) -> vec4<f32> {
    var four: vec4<f32>;
    for (var index = 0u; index < 4u; index++) {
        let position = softened(half, thread)[index];
        four[index] = scores[position][thread / 16u] * scales_of(position).x;
    }
    return four;
}

fn set_weights(token: u32, half: u32, weights: vec4<f32>, thread: u32) {
    for (var index = 0u; index < 4u; index++) {
        let position = softened(half, thread)[index];
        scores[position][thread / 16u] = weights[index] * scales_of(position).y;
    }
}

// Four threads, which are eight apart, sum a chunk of the values for every head. Each takes every
// fourth position, with several loads under way at once, and is left with two of the columns.
fn weigh(chunk: u32, positions: u32, partials: u32, thread: u32) {
    let quarter = thread / 8u % 4u;
    let offset = value_offset() + chunk;
    var sums: array<mat2x4<f32>, TEAM>;
    for (var first = 0u; first < select(0u, positions, chunk < CHUNKS); first += 16u) {
        let at = first + quarter + vec4(0u, 4u, 8u, 12u);
        let a = floats_of(state[keys[at.x] + offset]);
        let b = floats_of(state[keys[at.y] + offset]);
        let c = floats_of(state[keys[at.z] + offset]);
        let d = floats_of(state[keys[at.w] + offset]);
        for (var head = 0u; head < TEAM; head++) {
            let w = vec4(scores[at.x][head], scores[at.y][head], scores[at.z][head], scores[at.w][head]);
            sums[head] = mat2x4(
                chain_rows(mat4x4(a[0], b[0], c[0], d[0]), w, sums[head][0]),
                chain_rows(mat4x4(a[1], b[1], c[1], d[1]), w, sums[head][1]),
            );
        }
    }
    for (var head = 0u; head < TEAM; head++) {
        let low = sums[head][0];
        let high = sums[head][1];
        let x = sum_apart(sum_apart(low.x, high.x, thread, 16u), sum_apart(low.z, high.z, thread, 16u), thread, 8u);
        let y = sum_apart(sum_apart(low.y, high.y, thread, 16u), sum_apart(low.w, high.w, thread, 16u), thread, 8u);
        if chunk < CHUNKS {
            let at = partials + head * PARTIAL_FLOATS + 8u * chunk + 2u * quarter;
            arena[at] = x;
            arena[at + 1u] = y;
        }
    }
}

fn attend_span(span: Span, thread: u32) {
    let positions = span.positions.x;
    for (var step = 0u; step < (TEAM * 2u * CHUNKS + SPAN - 1u) / SPAN; step++) {
        let index = step * SPAN + thread;
        let head = index / (2u * CHUNKS);
        let quad = index % (2u * CHUNKS);
        let query = query_quad(span, 0u, head, quad);
        if head < TEAM {
            queries[(2u * head + quad % 2u) * CHUNKS + quad / 2u] = query;
        }
    }
    workgroupBarrier();
    for (var position = 0u; position < positions; position += SPAN / 2u) {
        score(position + 4u * eight_of(thread), thread);
    }
    workgroupBarrier();
    soften(span, 0u, thread);
    workgroupBarrier();
    for (var chunk = 0u; chunk < VALUE_WIDTH / 8u; chunk += SPAN / 4u) {
        weigh(chunk + thread / 32u * 8u + thread % 8u, positions, span.partials.x, thread);
    }
}
