// `spillway_ops::Picking`. Each kernel has a row of the grid for each token.

struct Arguments {
    queries: u32,
    width: u32,
    position: u32,
    group_positions: u32,
    // From one stored row to the next.
    row_words: u32,
    out: u32,
    picks: u32,
    heads: u32,
    weights: u32,
    // If `keeps_newest`, a candidate is a block of `candidate_groups`.
    keeps_newest: u32,
    candidate_groups: u32,
    // The blocks that were picked before, or NONE.
    blocks: u32,
    block_groups: u32,
    block_count: u32,
    scores: u32,
    score_stride: u32,
}

// Two f16 an element.
@group(1) @binding(0) var<storage, read_write> state: array<u32>;

fn visible_groups(token: u32) -> u32 {
    return (arguments.position + token + 1u) / arguments.group_positions;
}

fn count_candidates(token: u32) -> u32 {
    let groups = visible_groups(token);
    if arguments.blocks == NONE {
        return (groups + arguments.candidate_groups - 1u) / arguments.candidate_groups;
    }
    let blocks = (groups + arguments.block_groups - 1u) / arguments.block_groups;
    return groups - (blocks - min(blocks, arguments.block_count)) * arguments.block_groups;
}

fn picked_number(token: u32, candidate: u32) -> u32 {
    if arguments.blocks == NONE {
        return candidate;
    }
    let block = arena[arguments.blocks + token * arguments.block_count + candidate / arguments.block_groups];
    return u32(block) * arguments.block_groups + candidate % arguments.block_groups;
}

// Half of the most heads, at the greatest width.
const LOADED_HEADS = 32u;
var<workgroup> queries: array<vec4<f32>, LOADED_HEADS * 128u / 4u>;

// `total`, plus the weighted products of the stored row at `row` with the loaded heads, four at a time.
fn add_heads(total: f32, row: u32, weights: u32, heads: u32) -> f32 {
    let quads = arguments.width / 4u;
    var score = total;
    for (var first = 0u; first < heads; first += 4u) {
        let some = first + vec4(0u, 1u, 2u, 3u);
        let loaded = min(some, vec4(heads - 1u));
        let at = loaded * quads;
        var sums = vec4(0.0);
        for (var quad = 0u; quad < quads; quad++) {
            let x = unpack4(vec2(state[row + 2u * quad], state[row + 2u * quad + 1u]));
            sums = vec4(
                chain4(queries[at.x + quad], x, sums.x),
                chain4(queries[at.y + quad], x, sums.y),
                chain4(queries[at.z + quad], x, sums.z),
                chain4(queries[at.w + quad], x, sums.w),
            );
        }
        let factors = select(vec4(0.0), gather_arena(weights + loaded), some < vec4(heads));
        score = chain4(factors, max(sums, vec4(0.0)), score);
    }
    return score;
}

// A thread for each candidate of each token that has a choice.
@compute @workgroup_size(THREADS)
fn score_candidates(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = group.y;
    let candidates = count_candidates(token);
    if candidates <= arguments.picks || group.x * THREADS >= candidates {
        return;
    }
    let candidate = group.x * THREADS + thread;
    let first_group = picked_number(token, min(candidate, candidates - 1u)) * arguments.candidate_groups;
    let quads = arguments.width / 4u;
    var best = LOWEST_KEY;
    for (var within = 0u; within < arguments.candidate_groups; within++) {
        let row = min(first_group + within, visible_groups(token) - 1u) * arguments.row_words;
        var score = 0.0;
        for (var first = 0u; first < arguments.heads; first += LOADED_HEADS) {
            let heads = min(arguments.heads - first, LOADED_HEADS);
            let first_head = token * arguments.heads + first;
            workgroupBarrier();
            for (var quad = thread; quad < heads * quads; quad += THREADS) {
                queries[quad] = arena4(arguments.queries + 4u * (first_head * quads + quad));
            }
            workgroupBarrier();
            if candidate < candidates {
                score = add_heads(score, row, arguments.weights + first_head, heads);
            }
        }
        // Only the newest block may have the very highest.
        best = max(best, min(key_of(score), -LOWEST_KEY - 1));
    }
    if candidate < candidates {
        let is_kept = arguments.keeps_newest != 0u && candidate == candidates - 1u;
        arena[arguments.scores + token * arguments.score_stride + candidate] = float_of(select(best, -LOWEST_KEY, is_kept));
    }
}

// A workgroup for each token.
@compute @workgroup_size(THREADS)
fn pick_candidates(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    pick_highest(group.y, arguments.scores + group.y * arguments.score_stride, count_candidates(group.y), thread);
}
