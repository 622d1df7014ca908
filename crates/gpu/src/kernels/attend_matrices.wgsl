// One span of attention on the matrix units, bound by moving keys and values through workgroup
// memory. Queries and weights are rounded to f16. A subgroup stages a slab of 16 positions and 32
// columns at a time. The heads are a matrix's columns, eight for each token; those past the team's are
// never read.

const HEADS = 8u * TOKENS;
const SLABS = (WIDTH + 31u) / 32u;
// `operands` has [head][column] of the queries, which [head][position] of the weights replace; and
// then each subgroup's slab. The gaps keep the lines of a matrix on different memory banks.
const HEAD_PITCH = max(32u * SLABS, SPAN) + 8u;
const SLAB_PITCH = 40u;
const SLABS_AT = HEADS * HEAD_PITCH;
const OPERAND_HALVES = max(SLABS_AT + 4u * 16u * SLAB_PITCH, SIDE * HEAD_PITCH);
// A subgroup's `sums` are [16 of its 32 positions or columns][head][16]. The second sixteen start
// after the last head of the first, and so must be stored later.
const SUBGROUP_SUMS = (HEADS + WIDE * SIDE) * 16u;
const SUM_FLOATS = 4u * SUBGROUP_SUMS;
// The matrices along a slab's columns, along its positions, and along the heads.
const LONG = 32u / SIDE;
const SHORT = 16u / SIDE;
const WIDE = (HEADS + SIDE - 1u) / SIDE;
// Slabs whose loads are under way together.
const DEPTH = 4u;

// A thread has a chunk of two positions of a slab, eight apart.
alias Share = array<Chunk, 2>;

// Neighbouring positions are four apart, which puts them on different memory banks.
fn own_position(first: u32, thread: u32) -> u32 {
    return first + thread / 4u % 2u * 4u + thread / 8u % 4u;
}

// `offset` is zero for keys. Past the last chunk it is the last again.
fn fetch(first: u32, slab: u32, offset: u32, thread: u32) -> Share {
    let chunk = offset + min(4u * slab + thread % 4u, CHUNKS - 1u);
    let position = own_position(first, thread);
    return Share(state[keys[position] + chunk], state[keys[position + 8u] + chunk]);
}

fn slab_at(thread: u32) -> u32 {
    return SLABS_AT + thread / 32u * 16u * SLAB_PITCH;
}

fn stage_chunk(chunk: Chunk, position: u32, is_value: bool, thread: u32) {
    let quad = (slab_at(thread) + position % 16u * SLAB_PITCH) / 4u + thread % 4u * 2u;
    if IN_BYTES {
        let floats = floats_of(chunk) * scales[position * u32(IN_BYTES)][u32(is_value)];
        set_operands(quad, vec4<f16>(floats[0]));
        set_operands(quad + 1u, vec4<f16>(floats[1]));
    } else {
        set_operands(quad, bitcast<vec4<f16>>(chunk.xy));
        set_operands(quad + 1u, bitcast<vec4<f16>>(vec2(chunk[CHUNK_WORDS - 2u], chunk[CHUNK_WORDS - 1u])));
    }
}

fn stage(share: Share, first: u32, is_value: bool, thread: u32) {
    subgroupBarrier();
    stage_chunk(share[0], own_position(first, thread), is_value, thread);
    stage_chunk(share[1], own_position(first, thread) + 8u, is_value, thread);
    subgroupBarrier();
}

// Matrix `index` of those that make up a subgroup's 32 positions or columns.
fn store_sums(matrix: Sums, index: u32, across: u32, thread: u32) {
    let at = sum_at(thread / 32u * 32u + index * SIDE, across * SIDE);
    subgroupBarrier();
    coopStore(matrix, &sums[at / PACKED], 16u / PACKED);
}

// `line` counts 32 positions or columns for each subgroup.
fn sum_at(line: u32, head: u32) -> u32 {
    return line / 32u * SUBGROUP_SUMS + (line / 16u % 2u * HEADS + head) * 16u + line % 16u;
}

// Half of the positions that a thread softens.
fn softened(half: u32, thread: u32) -> vec4<u32> {
    return half * 64u + thread % 16u * 4u + vec4(0u, 1u, 2u, 3u);
}

fn get_scores(token: u32, half: u32, thread: u32) -> vec4<f32> {
    return get_sums(sum_at(softened(half, thread).x, 8u * token + thread / 16u) / 4u);
}

fn set_weights(token: u32, half: u32, weights: vec4<f32>, thread: u32) {
    set_operands(((8u * token + thread / 16u) * HEAD_PITCH + softened(half, thread).x) / 4u, vec4<f16>(weights));
}

// The queries or the weights, from a column or a position on.
fn load_heads(across: u32, first: u32) -> Right {
    return coopLoad<Right>(&operands[(across * SIDE * HEAD_PITCH + first) / PACKED], HEAD_PITCH / PACKED);
}

// The first or the second 16 of a subgroup's positions.
fn score(half: u32, thread: u32) {
    let first = thread / 32u * 32u + 16u * half;
    var scores: array<Sums, SHORT * WIDE>;
    for (var slab = 0u; slab < SLABS; slab += DEPTH) {
        var shares: array<Share, DEPTH>;
        for (var ahead = 0u; ahead < min(DEPTH, SLABS); ahead++) {
            shares[ahead] = fetch(first, slab + ahead, 0u, thread);
        }
        for (var ahead = 0u; ahead < min(DEPTH, SLABS); ahead++) {
            if SLABS % DEPTH != 0u && slab + ahead == SLABS {
                break;
            }
            stage(shares[ahead], first, false, thread);
            for (var step = 0u; step < LONG; step++) {
                var queries: array<Right, WIDE>;
                for (var across = 0u; across < WIDE; across++) {
                    queries[across] = load_heads(across, (slab + ahead) * 32u + step * SIDE);
                }
                for (var down = 0u; down < SHORT; down++) {
                    let at = slab_at(thread) + (down * SLAB_PITCH + step) * SIDE;
                    let staged = coopLoadT<Left>(&operands[at / PACKED], SLAB_PITCH / PACKED);
                    for (var across = 0u; across < WIDE; across++) {
                        scores[down * WIDE + across] = coopMultiplyAdd(staged, queries[across], scores[down * WIDE + across]);
                    }
                }
            }
        }
    }
    for (var index = 0u; index < SHORT * WIDE; index++) {
        store_sums(scores[index], half * SHORT + index / WIDE, index % WIDE, thread);
    }
}

// A subgroup sums one slab's columns of the values over all the positions.
fn weigh(span: Span, slab: u32, thread: u32) {
    var totals: array<Sums, LONG * WIDE>;
    for (var first = 0u; first < span.positions.y; first += 16u * DEPTH) {
        var shares: array<Share, DEPTH>;
        for (var ahead = 0u; ahead < DEPTH; ahead++) {
            shares[ahead] = fetch(first + 16u * ahead, slab, value_offset(), thread);
        }
        for (var ahead = 0u; ahead < DEPTH; ahead++) {
            stage(shares[ahead], first + 16u * ahead, true, thread);
            for (var step = 0u; step < SHORT; step++) {
                var weights: array<Right, WIDE>;
                for (var across = 0u; across < WIDE; across++) {
                    weights[across] = load_heads(across, first + 16u * ahead + step * SIDE);
                }
                for (var down = 0u; down < LONG; down++) {
                    let at = slab_at(thread) + (step * SLAB_PITCH + down) * SIDE;
                    let staged = coopLoad<Left>(&operands[at / PACKED], SLAB_PITCH / PACKED);
                    for (var across = 0u; across < WIDE; across++) {
                        totals[down * WIDE + across] = coopMultiplyAdd(staged, weights[across], totals[down * WIDE + across]);
                    }
                }
            }
        }
    }
    for (var index = 0u; index < LONG * WIDE; index++) {
        store_sums(totals[index], index / WIDE, index % WIDE, thread);
    }
    subgroupBarrier();
    let column = 32u * slab + thread % 32u;
    if column < WIDTH {
        for (var token = 0u; token < TOKENS; token++) {
            for (var head = 0u; head < TEAM; head++) {
                arena[span.partials[token] + head * PARTIAL_FLOATS + column] = get_sum(sum_at(thread, 8u * token + head));
            }
        }
    }
}

fn attend_span(span: Span, thread: u32) {
    // Zeros follow a query to the end of its last slab.
    for (var step = 0u; step < (TEAM * 8u * SLABS + SPAN - 1u) / SPAN; step++) {
        let head = (step * SPAN + thread) / (8u * SLABS);
        let quad = (step * SPAN + thread) % (8u * SLABS);
        for (var token = 0u; token < TOKENS; token++) {
            let query = query_quad(span, token, head, min(quad, WIDTH / 4u - 1u));
            if head < TEAM {
                set_operands((8u * token + head) * HEAD_PITCH / 4u + quad, vec4<f16>(select(vec4(0.0), query, quad < WIDTH / 4u)));
            }
        }
    }
    workgroupBarrier();
    for (var half = 0u; half < 2u; half++) {
        score(half, thread);
    }
    workgroupBarrier();
    for (var token = 0u; token < TOKENS; token++) {
        soften(span, token, thread);
    }
    workgroupBarrier();
    for (var slab = thread / 32u; 32u * slab < VALUE_WIDTH; slab += 4u) {
        weigh(span, slab, thread);
    }
}
