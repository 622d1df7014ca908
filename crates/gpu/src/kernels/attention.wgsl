// Attention over stored keys and values, which bound it in decode.
//
// A team is up to TEAM query heads of one token that share a key/value head. The positions that the
// token sees are cut into spans of SPAN. `attend` gives a workgroup one team and one span, so the
// keys and values are read once for the team. `merge` joins the spans from left to right. Prefill
// runs the same kernels, so a token's result does not depend on its company.
//
// `attend_floats.wgsl` or `attend_matrices.wgsl` has the two products of a span.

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
    // The biases, unless NONE: `rank` profiles of `extent` distances.
    profiles: u32,
    profile_weights: u32,
    own_sinks: u32,
    rank: u32,
    extent: u32,
    // This dispatch's first team, counted over all tokens, and how many it has.
    first_team: u32,
    count: u32,
    // [team][span][head]: the weighted values, the top score, and the sum of the weights.
    partials: u32,
    spans: u32,
    scale: f32,
}

// For each position, every head's key and then every head's value.
@group(1) @binding(0) var<storage, read_write> state: array<Chunk>;

// Positions for one workgroup, which has a thread for each. It is part of the rounding.
const SPAN: u32 = 128u;
const THREADS = SPAN;
const CHUNKS = WIDTH / 8u;
const PARTIAL_FLOATS = WIDTH + 2u;
const VALUE_WIDTH = WIDTH;
const LOWEST = -3.0e38;

struct Team {
    token: u32,
    key_head: u32,
    // The first query head, counted over all tokens.
    first_head: u32,
    heads: u32,
}

// A workgroup's share of a team, and of the same heads of the next token if TOKENS is two.
struct Span {
    heads: u32,
    first_heads: vec2<u32>,
    positions: vec2<u32>,
    partials: vec2<u32>,
    // How far back the span's first position lies.
    farthest: vec2<u32>,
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

// From a key to its value.
fn value_offset() -> u32 {
    return arguments.key_heads * CHUNKS;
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
// At eight bits, the scales of its key and its value.
var<workgroup> scales: array<vec2<f32>, select(1u, SPAN, IN_BYTES)>;

// A short team repeats its last head.
fn query_quad(span: Span, token: u32, head: u32, quad: u32) -> vec4<f32> {
    return arena4(arguments.queries + (span.first_heads[token] + min(head, span.heads - 1u)) * arguments.query_stride + 4u * quad);
}

// Adds the biases of a head, which is counted over all tokens.
fn biased(scores: vec4<f32>, head: u32, distances: vec4<u32>) -> vec4<f32> {
    var sums = scores;
    let is_near = distances < vec4(arguments.extent);
    let at = arguments.profiles + select(vec4(0u), distances, is_near);
    for (var profile = 0u; profile < select(0u, arguments.rank, any(is_near)); profile++) {
        let values = select(vec4(0.0), gather_vectors(at + profile * arguments.extent), is_near);
        sums = fma(vec4(arena[arguments.profile_weights + head * arguments.rank + profile]), values, sums);
    }
    return sums;
}

fn soften(span: Span, token: u32, thread: u32) {
    let positions = span.positions[token];
    let partials = span.partials[token];
    let head = thread / 16u;
    let is_low_seen = softened(0u, thread) < vec4(positions);
    let is_high_seen = softened(1u, thread) < vec4(positions);
    var low = vec4(LOWEST);
    var high = low;
    if head < TEAM {
        var low_scores = get_scores(token, 0u, thread) * arguments.scale;
        var high_scores = get_scores(token, 1u, thread) * arguments.scale;
        if arguments.profiles != NONE {
            let own = span.first_heads[token] + min(head, span.heads - 1u);
            low_scores = biased(low_scores, own, span.farthest[token] - softened(0u, thread));
            high_scores = biased(high_scores, own, span.farthest[token] - softened(1u, thread));
        }
        low = select(low, low_scores, is_low_seen);
        high = select(high, high_scores, is_high_seen);
    }
    leave_weights(mat2x4(low, high), is_low_seen, is_high_seen, token, partials, thread);
}

// The teams are the grid's first dimension, so that workgroups that read the same span run together.
@compute @workgroup_size(SPAN)
fn attend(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // A last token that has no partner is its own.
    let token_teams = arguments.key_heads * arguments.teams;
    let early = group.x + group.x / token_teams * token_teams * (TOKENS - 1u);
    let late = select(early, early + token_teams, TOKENS == 2u && early + token_teams < arguments.count);
    let partner = find_team(early);
    let team = find_team(late);
    let first = group.y * SPAN;
    let ends = vec2(seen(partner.token), seen(team.token));
    if first >= ends.y {
        return;
    }
    let positions = min(vec2(SPAN), max(ends, vec2(first)) - first);
    let place = place_of(team.token, first + min(thread, positions.y - 1u));
    let start = place * arguments.key_heads * (2u * CHUNKS + u32(IN_BYTES));
    keys[thread] = start + team.key_head * CHUNKS;
    if IN_BYTES {
        scales[thread] = bitcast<vec2<f32>>(state[start + 2u * arguments.key_heads * CHUNKS + team.key_head].xy);
    }
    let partials = vec2(partial_at(early, group.y, 0u), partial_at(late, group.y, 0u));
    attend_span(Span(team.heads, vec2(partner.first_head, team.first_head), positions, partials, ends - 1u - first), thread);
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
    if arguments.profiles != NONE {
        sink = arena[arguments.own_sinks + team.first_head + head];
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
