// Attention over stored keys and values, which bound it in decode.
//
// A team is up to TEAM query heads of one token that share a key/value head. `attend` gives a
// workgroup one team and one span of SPAN positions, so the keys and values are read once for the
// team. `merge` joins the spans from left to right. Spans start at multiples of SPAN, and prefill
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
    // This dispatch's first team, counted over all tokens.
    first_team: u32,
    // [team][span][head]: the weighted values, the top score, and the sum of the weights.
    partials: u32,
    spans: u32,
    scale: f32,
}
var<immediate> arguments: Arguments;

// For each position, every head's key and then every head's value. Eight f16 an element.
@group(1) @binding(0) var<storage, read_write> state: array<vec4<u32>>;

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

fn unpack4(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn chain(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

var<workgroup> queries: array<vec4<f32>, TEAM * WIDTH / 4u>;
// Scores, and then weights.
var<workgroup> scores: array<array<f32, TEAM>, SPAN>;
var<workgroup> tops: array<array<f32, TEAM>, 8>;

fn score(thread: u32, key: u32) {
    var sums: array<f32, TEAM>;
    for (var step = 0u; step < WIDTH / 8u; step++) {
        let words = state[key + step];
        let low = unpack4(words.xy);
        let high = unpack4(words.zw);
        for (var head = 0u; head < TEAM; head++) {
            let at = head * (WIDTH / 4u) + 2u * step;
            sums[head] = chain(queries[at + 1u], high, chain(queries[at], low, sums[head]));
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

// Sums two columns of the values for every head.
fn weigh(word: u32, values: u32, stride: u32, positions: u32, partials: u32) {
    var sums: array<vec2<f32>, TEAM>;
    for (var index = 0u; index < positions; index++) {
        let value = unpack2x16float(state[values + index * stride + word / 4u][word % 4u]);
        for (var head = 0u; head < TEAM; head++) {
            sums[head] = fma(vec2(scores[index][head]), value, sums[head]);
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
    let end = arguments.position + team.token + 1u;
    if first >= end {
        return;
    }
    let positions = min(SPAN, end - first);
    let stride = 2u * arguments.key_heads * (WIDTH / 8u);
    let keys = first * stride + team.key_head * (WIDTH / 8u);
    let partials = partial_at(group.y, group.x, 0u);

    // A short team repeats its last head.
    for (var index = thread; index < TEAM * WIDTH / 4u; index += SPAN) {
        let head = team.first_head + min(index / (WIDTH / 4u), team.heads - 1u);
        let query = arguments.queries + head * arguments.query_stride;
        queries[index] = arena4(query + index % (WIDTH / 4u) * 4u);
    }
    workgroupBarrier();
    if thread < positions {
        score(thread, keys + thread * stride);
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
    if thread < positions {
        for (var head = 0u; head < TEAM; head++) {
            scores[thread][head] = exp(scores[thread][head] - top_score(head));
        }
    }
    workgroupBarrier();

    for (var word = thread; word < WIDTH / 2u; word += SPAN) {
        weigh(word, keys + stride / 2u, stride, positions, partials);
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
    let spans = (arguments.position + team.token) / SPAN + 1u;
    var top = LOWEST;
    for (var span = 0u; span < spans; span++) {
        top = max(top, arena[partial_at(id.y, span, head) + WIDTH]);
    }
    var sums = vec2(0.0);
    for (var span = 0u; span < spans; span++) {
        let at = partial_at(id.y, span, head);
        let weight = exp(arena[at + WIDTH] - top);
        sums = fma(vec2(weight), vec2(arena[at + column], arena[at + WIDTH + 1u]), sums);
    }
    var result = sums.x / sums.y;
    if arguments.query_stride > WIDTH {
        let query = arguments.queries + (team.first_head + head) * arguments.query_stride;
        result *= sigmoid(arena[query + WIDTH + column]);
    }
    arena[arguments.out + (team.first_head + head) * WIDTH + column] = result;
}
