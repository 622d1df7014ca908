// Attention to latents, bound like `attention.wgsl`, whose two products of a span it shares.
//
// A team is up to TEAM heads of one token. `attend_latents` gives a workgroup one team and one span of
// the state that is bound: the token's own, or in a second dispatch the compressed rows. A span is
// counted from the first row that the token sees. `merge_latents` joins those of both in order.

struct Arguments {
    out: u32,
    queries: u32,
    query_tails: u32,
    tail_stride: u32,
    angles: u32,
    angle_count: u32,
    heads: u32,
    // Teams for each token.
    teams: u32,
    position: u32,
    // How far back a token sees in its own state.
    window: u32,
    // Of the state that is bound: the rows that it holds before it starts again, and the chunks of one.
    ring: u32,
    row_chunks: u32,
    has_compressed: u32,
    is_compressed: u32,
    // If not NONE, the `picks` groups that each token sees.
    groups: u32,
    picks: u32,
    group_positions: u32,
    // A score for each head, or NONE.
    sinks: u32,
    // This dispatch's first team, counted over all tokens.
    first_team: u32,
    // [team][span][head]: the weighted values, the top score, and the sum of the weights.
    partials: u32,
    // A team has room for `spans`, of which the first `own_spans` are for its own state.
    spans: u32,
    own_spans: u32,
    scale: f32,
}

@group(1) @binding(0) var<storage, read_write> state: array<Chunk>;

// Rows for one workgroup, which has a thread for each. It is part of the rounding.
const SPAN: u32 = 128u;
const THREADS = SPAN;
const TOKENS = 1u;
const CHUNKS = WIDTH / 8u;
const PARTIAL_FLOATS = WIDTH + 2u;
const LOWEST = -3.0e38;

struct Span {
    token: u32,
    first_head: u32,
    positions: vec2<u32>,
    partials: vec2<u32>,
}

// Where each row is. Past the span's end it is the last again, with a weight of zero.
var<workgroup> keys: array<u32, SPAN>;
// Latents have sixteen bits, so the products never read this.
var<workgroup> scales: array<vec2<f32>, 1>;

fn value_offset() -> u32 {
    return 0u;
}

fn partial_at(team: u32, span: u32, head: u32) -> u32 {
    return arguments.partials + ((team * arguments.spans + span) * TEAM + head) * PARTIAL_FLOATS;
}

fn picks_positions() -> bool {
    return arguments.groups != NONE && arguments.has_compressed == 0u;
}

// The rows that a token sees: of its own state, and compressed.
fn seen(token: u32) -> vec2<u32> {
    let end = arguments.position + token + 1u;
    let size = arguments.group_positions;
    let kept = min(arguments.picks, end / size);
    let own = select(min(end, arguments.window), kept * size + end % size, picks_positions());
    return vec2(own, kept * arguments.has_compressed);
}

fn pick(token: u32, number: u32) -> u32 {
    if arguments.groups == NONE {
        return number;
    }
    let complete = (arguments.position + token + 1u) / arguments.group_positions;
    return min(u32(max(arena[arguments.groups + token * arguments.picks + number], 0.0)), complete - 1u);
}

// One of the `count` rows that a token sees in the state that is bound.
fn row_of(token: u32, count: u32, entry: u32) -> u32 {
    if arguments.is_compressed != 0u {
        return pick(token, entry);
    }
    let size = arguments.group_positions;
    if picks_positions() && entry / size < count / size {
        return pick(token, entry / size) * size + entry % size;
    }
    return arguments.position + token + 1u - count + entry;
}

// A short team repeats its last head.
fn query_quad(span: Span, token: u32, head: u32, quad: u32) -> vec4<f32> {
    let number = span.token * arguments.heads + min(span.first_head + head, arguments.heads - 1u);
    let left = WIDTH - 4u * quad;
    let tail = arguments.query_tails + (number + 1u) * arguments.tail_stride - left;
    let four = arena4(select(tail, arguments.queries + number * VALUE_WIDTH + 4u * quad, 4u * quad < VALUE_WIDTH));
    return vec4(turned(four.xy, span.token, left, 1.0), turned(four.zw, span.token, left - 2u, 1.0));
}

fn soften(span: Span, token: u32, thread: u32) {
    let head = thread / 16u;
    let is_low_seen = softened(0u, thread) < span.positions.xxxx;
    let is_high_seen = softened(1u, thread) < span.positions.xxxx;
    var low = vec4(LOWEST);
    var high = low;
    if head < TEAM {
        low = select(low, get_scores(token, 0u, thread) * arguments.scale, is_low_seen);
        high = select(high, get_scores(token, 1u, thread) * arguments.scale, is_high_seen);
    }
    leave_weights(mat2x4(low, high), is_low_seen, is_high_seen, token, span.partials.x, thread);
}

// The teams are the grid's first dimension, so that workgroups that read the same span run together.
@compute @workgroup_size(SPAN)
fn attend_latents(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let team = arguments.first_team + group.x;
    let token = team / arguments.teams;
    let both = seen(token);
    let count = select(both.x, both.y, arguments.is_compressed != 0u);
    let first = group.y * SPAN;
    if first >= count {
        return;
    }
    let rows = min(SPAN, count - first);
    keys[thread] = row_of(token, count, first + min(thread, rows - 1u)) % arguments.ring * arguments.row_chunks;
    let partials = partial_at(group.x, arguments.is_compressed * arguments.own_spans + group.y, 0u);
    attend_span(Span(token, team % arguments.teams * TEAM, vec2(rows), vec2(partials)), thread);
}

// Where four of a token's spans are, from its first. Past the last it is the last again.
fn four_partials(numbers: vec4<u32>, spans: vec2<u32>) -> vec4<u32> {
    let at = min(numbers, vec4(spans.x + spans.y - 1u));
    return select(at, at - spans.x + arguments.own_spans, at >= spans.xxxx) * TEAM * PARTIAL_FLOATS;
}

// A thread for each pair of floats of each team's output.
@compute @workgroup_size(SPAN)
fn merge_latents(@builtin(global_invocation_id) id: vec3<u32>) {
    let team = arguments.first_team + id.y;
    let token = team / arguments.teams;
    let member = 2u * id.x / VALUE_WIDTH;
    let column = 2u * id.x % VALUE_WIDTH;
    let head = team % arguments.teams * TEAM + member;
    if member >= TEAM || head >= arguments.heads {
        return;
    }
    let spans = (seen(token) + SPAN - 1u) / SPAN;
    let count = spans.x + spans.y;
    var sink = LOWEST;
    if arguments.sinks != NONE {
        sink = vectors[arguments.sinks + head];
    }
    let start = partial_at(id.y, 0u, member);
    var peaks = vec4(sink);
    for (var numbers = vec4(0u, 1u, 2u, 3u); numbers.x < count; numbers += 4u) {
        peaks = max(peaks, gather_arena(start + four_partials(numbers, spans) + WIDTH));
    }
    let top = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    var sums = vec3(0.0, 0.0, exp(max(sink - top, -200.0)));
    for (var numbers = vec4(0u, 1u, 2u, 3u); numbers.x < count; numbers += 4u) {
        let at = start + four_partials(numbers, spans);
        let weights = select(vec4(0.0), exp(gather_arena(at + WIDTH) - top), numbers < vec4(count));
        sums.x = chain4(weights, gather_arena(at + column), sums.x);
        sums.y = chain4(weights, gather_arena(at + column + 1u), sums.y);
        sums.z = chain4(weights, gather_arena(at + WIDTH + 1u), sums.z);
    }
    let pair = turned(sums.xy / sums.z, token, WIDTH - column, -1.0);
    let at = arguments.out + (token * arguments.heads + head) * VALUE_WIDTH + column;
    arena[at] = pair.x;
    arena[at + 1u] = pair.y;
}
