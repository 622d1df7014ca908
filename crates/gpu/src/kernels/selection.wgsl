// Picks the groups of positions that sparse attention sees, in three steps.

struct Arguments {
    out: u32,
    picks: u32,
    queries: u32,
    heads: u32,
    keys: u32,
    width: u32,
    angles: u32,
    group_angles: u32,
    angle_count: u32,
    position: u32,
    group_positions: u32,
    query_norm: u32,
    key_norm: u32,
    query_epsilon: f32,
    key_epsilon: f32,
    // `score` and `pick`: their first token, and each token's scores.
    first_token: u32,
    scores: u32,
    score_stride: u32,
}

// Two f16 an element. A group's last position has its key, and each other its token's own.
@group(1) @binding(0) var<storage, read_write> state: array<u32>;

// The mean of the keys of the group that ends with `token`. Those of this call are still to be stored.
fn pool_keys(token: u32, word: u32) -> vec2<f32> {
    var sum = vec2(0.0);
    for (var back = 0u; back < arguments.group_positions; back++) {
        let fresh = pack_arena(arguments.keys + (token - min(back, token)) * arguments.width + 2u * word);
        let stored = state[(arguments.position + token - back) * (arguments.width / 2u) + word];
        sum += unpack2x16float(select(fresh, stored, back > token));
    }
    return sum / f32(arguments.group_positions);
}

// A workgroup for each query head of each token, and one for its key. A head is at most 256 wide.
@compute @workgroup_size(THREADS)
fn index_heads(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let width = arguments.width;
    let token = group.y;
    let angles = token * 2u * arguments.angle_count;
    if group.x < arguments.heads {
        let query = arguments.queries + (token * arguments.heads + group.x) * width;
        let turn = Turn(arguments.angles + angles, arguments.angle_count, false);
        load_head(query, width, thread);
        prepare_head(width, arguments.query_norm, arguments.query_epsilon, turn, thread);
        store_head(query, width, thread);
        return;
    }
    let position = arguments.position + token;
    let at = position * (width / 2u) + thread;
    if (position + 1u) % arguments.group_positions != 0u {
        if thread < width / 2u {
            state[at] = pack_arena(arguments.keys + token * width + 2u * thread);
        }
        return;
    }
    if thread < width / 2u {
        let mean = pool_keys(token, thread);
        head[2u * thread] = mean.x;
        head[2u * thread + 1u] = mean.y;
    }
    let turn = Turn(arguments.group_angles + angles, arguments.angle_count, false);
    prepare_head(width, arguments.key_norm, arguments.key_epsilon, turn, thread);
    if thread < width / 2u {
        state[at] = pack_head(2u * thread);
    }
}

fn complete_groups(token: u32) -> u32 {
    return (arguments.position + token + 1u) / arguments.group_positions;
}

var<workgroup> queries: array<vec4<f32>, 16u * 256u / 4u>;

// A thread for each group of each token that has a choice. It takes the heads four at a time.
@compute @workgroup_size(THREADS)
fn score(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = arguments.first_token + group.y;
    let groups = complete_groups(token);
    if groups <= arguments.picks || group.x * THREADS >= groups {
        return;
    }
    let quads = arguments.width / 4u;
    for (var quad = thread; quad < arguments.heads * quads; quad += THREADS) {
        queries[quad] = arena4(arguments.queries + 4u * (token * arguments.heads * quads + quad));
    }
    workgroupBarrier();
    let index = group.x * THREADS + thread;
    if index >= groups {
        return;
    }
    let key = ((index + 1u) * arguments.group_positions - 1u) * 2u * quads;
    var total = 0.0;
    for (var first = 0u; first < arguments.heads; first += 4u) {
        let heads = first + vec4(0u, 1u, 2u, 3u);
        let at = min(heads, vec4(arguments.heads - 1u)) * quads;
        var sums = vec4(0.0);
        for (var quad = 0u; quad < quads; quad++) {
            let x = unpack4(vec2(state[key + 2u * quad], state[key + 2u * quad + 1u]));
            sums = vec4(
                chain4(queries[at.x + quad], x, sums.x),
                chain4(queries[at.y + quad], x, sums.y),
                chain4(queries[at.z + quad], x, sums.z),
                chain4(queries[at.w + quad], x, sums.w),
            );
        }
        sums = select(vec4(0.0), max(sums, vec4(0.0)), heads < vec4(arguments.heads));
        total += (sums.x + sums.y) + (sums.z + sums.w);
    }
    arena[arguments.scores + group.y * arguments.score_stride + index] = total;
}

fn picked_number(token: u32, group: u32) -> u32 {
    return group;
}

// A workgroup for each token.
@compute @workgroup_size(THREADS)
fn pick(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = arguments.first_token + group.y;
    pick_highest(token, arguments.scores + group.y * arguments.score_stride, complete_groups(token), thread);
}
