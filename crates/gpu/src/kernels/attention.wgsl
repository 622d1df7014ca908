// Attention over stored keys and values, which bound it in decode.
//
// A team is up to TEAM query heads of one token that share a key/value head. The positions that the
// token sees are cut into spans of SPAN. `attend` gives a workgroup one team and one span, so the
// keys and values are read once for the team. `merge` joins the spans from left to right. Prefill
// runs the same kernels, so a token's result does not depend on its company.

struct Arguments {
    out: u32,
    queries: u32,
    query_heads: u32,
    // Twice the width if a gate follows each head.
    query_stride: u32,
    key_heads: u32,
    // Teams for each key/value head.
    teams: u32,
    position: u32,
    // How far back a token sees, and the positions that the state holds before it starts again.
    window: u32,
    ring: u32,
    // The end of the call's positions if its tokens see each other, or else zero.
    mutual_end: u32,
    // If not NONE, the `picks` groups of positions that each token sees, besides its own.
    groups: u32,
    picks: u32,
    group_positions: u32,
    // A score for each query head, or NONE.
    sinks: u32,
    // This dispatch's first team, counted over all tokens.
    first_team: u32,
    // [team][span][head]: the weighted values, the top score, and the sum of the weights.
    partials: u32,
    spans: u32,
    scale: f32,
}

// For each position, every head's key and then every head's value. Eight f16 an element.
@group(1) @binding(0) var<storage, read_write> state: array<vec4<u32>>;

// Positions for one workgroup, which has a thread for each. It is part of the rounding.
const SPAN: u32 = 128u;
const PARTIAL_FLOATS = WIDTH + 2u;
const LOWEST = -3.0e38;

struct Team {
    token: u32,
    key_head: u32,
    // The first query head, counted over all tokens.
    first_head: u32,
    heads: u32,
}

fn find_team(index: u32) -> Team {
    let group = arguments.query_heads / arguments.key_heads;
    let team = arguments.first_team + index;
    let shared_head = team / arguments.teams;
    let skipped = team % arguments.teams * TEAM;
    return Team(
        shared_head / arguments.key_heads,
        shared_head % arguments.key_heads,
        shared_head * group + skipped,
        min(TEAM, group - skipped),
    );
}

fn partial_at(team: u32, span: u32, head: u32) -> u32 {
    return arguments.partials + ((team * arguments.spans + span) * TEAM + head) * PARTIAL_FLOATS;
}

// How many positions a token sees.
fn seen(token: u32) -> u32 {
    let end = arguments.position + token + 1u;
    if arguments.groups != NONE {
        let size = arguments.group_positions;
        return min(arguments.picks, end / size) * size + end % size;
    }
    return min(end, arguments.window) + max(end, arguments.mutual_end) - end;
}

// Where one of them is in the state.
fn place_of(token: u32, index: u32) -> u32 {
    let end = arguments.position + token + 1u;
    if arguments.groups == NONE {
        return (end - min(end, arguments.window) + index) % arguments.ring;
    }
    let size = arguments.group_positions;
    if index / size >= min(arguments.picks, end / size) {
        return end - end % size + index % size;
    }
    let group = u32(max(arena[arguments.groups + token * arguments.picks + index / size], 0.0));
    return min(group * size + index % size, end - 1u);
}

// Where each position's key is. Past the span's end it is the last again, with a weight of zero.
var<workgroup> keys: array<u32, SPAN>;
var<workgroup> queries: array<vec4<f32>, TEAM * WIDTH / 4u>;
// Scores, and then weights.
var<workgroup> scores: array<array<f32, TEAM>, SPAN>;
var<workgroup> tops: array<array<f32, TEAM>, 8>;

fn score(thread: u32, key: u32) {
    var sums: array<f32, TEAM>;
    for (var step = 0u; step < WIDTH / 8u; step += 2u) {
        let low = state[key + step];
        let high = state[key + step + 1u];
        let x = mat4x4(unpack4(low.xy), unpack4(low.zw), unpack4(high.xy), unpack4(high.zw));
        for (var head = 0u; head < TEAM; head++) {
            let at = head * (WIDTH / 4u) + 2u * step;
            let sum = chain4(queries[at + 1u], x[1], chain4(queries[at], x[0], sums[head]));
            sums[head] = chain4(queries[at + 3u], x[3], chain4(queries[at + 2u], x[2], sum));
        }
    }
    for (var head = 0u; head < TEAM; head++) {
        scores[thread][head] = sums[head] * arguments.scale;
    }
}

fn top_score(head: u32) -> f32 {
    var top = LOWEST;
    for (var part = 0u; part < 8u; part++) {
        top = max(top, tops[part][head]);
    }
    return top;
}

// Sums two columns of the values for every head, with several positions' loads under way at once.
fn weigh(word: u32, positions: u32, partials: u32) {
    let offset = arguments.key_heads * (WIDTH / 8u) + word / 4u;
    var sums: array<vec2<f32>, TEAM>;
    for (var first = 0u; first < positions; first += 16u) {
        for (var step = 0u; step < 16u; step++) {
            let value = unpack2x16float(state[keys[first + step] + offset][word % 4u]);
            for (var head = 0u; head < TEAM; head++) {
                sums[head] = fma(vec2(scores[first + step][head]), value, sums[head]);
            }
        }
    }
    for (var head = 0u; head < TEAM; head++) {
        let at = partials + head * PARTIAL_FLOATS + 2u * word;
        arena[at] = sums[head].x;
        arena[at + 1u] = sums[head].y;
    }
}

@compute @workgroup_size(SPAN)
fn attend(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let team = find_team(group.y);
    let first = group.x * SPAN;
    let end = seen(team.token);
    if first >= end {
        return;
    }
    let positions = min(SPAN, end - first);
    let place = place_of(team.token, first + min(thread, positions - 1u));
    let key = (place * 2u * arguments.key_heads + team.key_head) * (WIDTH / 8u);
    keys[thread] = key;
    let partials = partial_at(group.y, group.x, 0u);

    // A short team repeats its last head.
    for (var index = thread; index < TEAM * WIDTH / 4u; index += SPAN) {
        let head = team.first_head + min(index / (WIDTH / 4u), team.heads - 1u);
        let query = arguments.queries + head * arguments.query_stride;
        queries[index] = arena4(query + index % (WIDTH / 4u) * 4u);
    }
    workgroupBarrier();
    if thread < positions {
        score(thread, key);
    }
    workgroupBarrier();
    if thread < 8u * TEAM {
        var top = LOWEST;
        for (var index = thread / TEAM; index < positions; index += 8u) {
            top = max(top, scores[index][thread % TEAM]);
        }
        tops[thread / TEAM][thread % TEAM] = top;
    }
    workgroupBarrier();
    for (var head = 0u; head < TEAM; head++) {
        scores[thread][head] = select(0.0, exp(scores[thread][head] - top_score(head)), thread < positions);
    }
    workgroupBarrier();

    for (var word = thread; word < WIDTH / 2u; word += SPAN) {
        weigh(word, positions, partials);
    }
    if thread < TEAM {
        var total = 0.0;
        for (var index = 0u; index < positions; index++) {
            total += scores[index][thread];
        }
        arena[partials + thread * PARTIAL_FLOATS + WIDTH] = top_score(thread);
        arena[partials + thread * PARTIAL_FLOATS + WIDTH + 1u] = total;
    }
}

// A thread for each float of each team's output.
@compute @workgroup_size(SPAN)
fn merge(@builtin(global_invocation_id) id: vec3<u32>) {
    let team = find_team(id.y);
    let head = id.x / WIDTH;
    let column = id.x % WIDTH;
    if head >= team.heads {
        return;
    }
    let last = vec4((seen(team.token) - 1u) / SPAN);
    var sink = LOWEST;
    if arguments.sinks != NONE {
        sink = vectors[arguments.sinks + (team.first_head + head) % arguments.query_heads];
    }
    // Four spans at a time. Past the last it is the last again, with a weight of zero.
    let start = partial_at(id.y, 0u, head);
    var peaks = vec4(sink);
    for (var spans = vec4(0u, 1u, 2u, 3u); spans.x <= last.x; spans += 4u) {
        peaks = max(peaks, gather_arena(start + min(spans, last) * TEAM * PARTIAL_FLOATS + WIDTH));
    }
    let top = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    var sums = vec2(0.0, exp(max(sink - top, -200.0)));
    for (var spans = vec4(0u, 1u, 2u, 3u); spans.x <= last.x; spans += 4u) {
        let at = start + min(spans, last) * TEAM * PARTIAL_FLOATS;
        let weights = select(vec4(0.0), exp(gather_arena(at + WIDTH) - top), spans <= last);
        sums.x = chain4(weights, gather_arena(at + column), sums.x);
        sums.y = chain4(weights, gather_arena(at + WIDTH + 1u), sums.y);
    }
    var result = sums.x / sums.y;
    if arguments.query_stride > WIDTH {
        let query = arguments.queries + (team.first_head + head) * arguments.query_stride;
        result *= sigmoid(arena[query + WIDTH + column]);
    }
    arena[arguments.out + (team.first_head + head) * WIDTH + column] = result;
}
