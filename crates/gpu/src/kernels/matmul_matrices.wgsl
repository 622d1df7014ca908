// The tiled product of quantized weights and rounded inputs, on the matrix units. Bytes are exact as
// f16, and so are a run's sums as f32, in any order. So this gives the bits of the byte products.
//
// A subgroup takes 32 rows through the members, a piece of 16 at a time. Two neighbouring threads
// decode two runs of a row, since those share their loads. WGSL cannot reach into a matrix, so each
// run's sums come back through workgroup memory, which bounds the kernel. A thread then gets four
// neighbouring rows for every fourth member.

// `operands` has [member][run], and then [subgroup][run of a pair][row of 16][half a run]. `sums` has
// [subgroup][member of a piece][row]. The gaps keep the lines of a matrix on different memory banks.
// NVIDIA's driver gives the workgroups that run side by side 48 KiB in all, so this is just under 24.
const PITCH = 40u;
const HALF_PITCH = 24u;
const PIECE = 16u;
const ODD_RUN = PIECE * HALF_PITCH + 32u;
const SUBGROUP_HALVES = ODD_RUN + PIECE * HALF_PITCH;
const OPERAND_HALVES = TILE * PITCH + ROWS / 32u * SUBGROUP_HALVES;
const SUM_FLOATS = ROWS / 32u * PIECE * PITCH;
// The matrices along a run or a subgroup's rows, and along half a run or a piece.
const LONG = 32u / SIDE;
const SHORT = LONG / 2u;

// [factor][row] and [member][factor], of those that are used.
const FACTORS = select(2u, 4u, HALVES);
var<workgroup> row_factors: array<f32, FACTORS * ROWS>;
var<workgroup> member_factors: array<f32, TILE * FACTORS>;

// A subgroup's rows of one run.
alias Weights = array<Right, LONG * LONG>;
alias Totals = array<mat4x4<f32>, TILE / PIECE>;

// A thread's share of a run of the inputs: half of a member.
struct Input {
    bytes: vec4<u32>,
    factors: vec4<f32>,
}

// In another order than the bytes', which is the same for weights and inputs.
fn four_halves(bytes: u32) -> vec4<f16> {
    return bitcast<vec4<f16>>(raised_pairs(bytes)) - f16(RAISE);
}

fn share_sixteen(quad: u32, bytes: vec4<u32>) {
    set_operands(quad, four_halves(bytes.x));
    set_operands(quad + 1u, four_halves(bytes.y));
    set_operands(quad + 2u, four_halves(bytes.z));
    set_operands(quad + 3u, four_halves(bytes.w));
}

fn fetch_input(input: u32, run: u32, thread: u32) -> Input {
    let at = input + min(run, arguments.runs - 1u) * 3u;
    return Input(rounded[at + thread % 2u], bitcast<vec4<f32>>(rounded[at + 2u]));
}

// A thread's run of a pair, in a row of each half of its subgroup's. Past the end it is the last again.
fn decode_pair(task: Task, first: u32, thread: u32) -> array<Quants, 2> {
    let rows = min(own_row(thread) + vec2(0u, PIECE), vec2(task.rows - 1u));
    let runs = (task.first_row + rows) * arguments.runs + min(first + thread % 2u, arguments.runs - 1u);
    return array(decode(task.planes, runs.x), decode(task.planes, runs.y));
}

fn own_row(thread: u32) -> u32 {
    return thread / 32u * 32u + thread % 32u / 2u;
}

// Half of both runs, for half of the subgroup's rows.
fn load_quarter(even: ptr<function, Weights>, odd: ptr<function, Weights>, side: u32, half: u32, bytes: vec4<u32>, thread: u32) {
    let first = TILE * PITCH + thread / 32u * SUBGROUP_HALVES;
    subgroupBarrier();
    share_sixteen((first + thread % 2u * ODD_RUN + thread % 32u / 2u * HALF_PITCH) / 4u, bytes);
    subgroupBarrier();
    for (var index = 0u; index < SHORT * SHORT; index++) {
        let at = first + index / SHORT * SIDE * HALF_PITCH + index % SHORT * SIDE;
        let place = (side * SHORT + index / SHORT) * LONG + half * SHORT + index % SHORT;
        (*even)[place] = coopLoad<Right>(&operands[at / PACKED], HALF_PITCH / PACKED);
        (*odd)[place] = coopLoad<Right>(&operands[(at + ODD_RUN) / PACKED], HALF_PITCH / PACKED);
    }
}

// Gives the factors of the rows that the thread decoded.
fn load_pair(even: ptr<function, Weights>, odd: ptr<function, Weights>, decoded: array<Quants, 2>, thread: u32) -> mat2x4<f32> {
    load_quarter(even, odd, 0u, 0u, decoded[0].low, thread);
    load_quarter(even, odd, 0u, 1u, decoded[0].high, thread);
    load_quarter(even, odd, 1u, 0u, decoded[1].low, thread);
    load_quarter(even, odd, 1u, 1u, decoded[1].high, thread);
    return mat2x4(decoded[0].factors, decoded[1].factors);
}

// The inputs and the factors of the even run or of the odd one.
fn share(parity: u32, factors: mat2x4<f32>, input: Input, thread: u32) {
    workgroupBarrier();
    share_sixteen(thread / 2u * (PITCH / 4u) + thread % 2u * 4u, input.bytes);
    if thread % 2u == parity {
        for (var factor = 0u; factor < FACTORS; factor++) {
            row_factors[factor * ROWS + own_row(thread)] = factors[0][factor];
            row_factors[factor * ROWS + own_row(thread) + PIECE] = factors[1][factor];
            member_factors[thread / 2u * FACTORS + factor] = input.factors[factor];
        }
    }
    workgroupBarrier();
}

fn first_sum(thread: u32) -> u32 {
    return thread / 32u * PIECE * PITCH;
}

// Where a thread's sums for the first of its members are, in quads.
fn own_sums(thread: u32) -> u32 {
    return first_sum(thread) / 4u + thread % 32u / 8u * (PITCH / 4u) + thread % 8u;
}

// The sums over some steps of a run. Each column belongs to one member.
fn multiply(w: ptr<function, Weights>, piece: u32, first: u32, steps: u32, thread: u32) -> mat4x4<f32> {
    var products: array<Sums, SHORT * LONG>;
    for (var step = first; step < first + steps; step++) {
        for (var down = 0u; down < SHORT; down++) {
            let at = (piece * PIECE + down * SIDE) * PITCH + step * SIDE;
            let x = coopLoadT<Left>(&operands[at / PACKED], PITCH / PACKED);
            for (var across = 0u; across < LONG; across++) {
                let index = down * LONG + across;
                products[index] = coopMultiplyAdd(x, (*w)[across * LONG + step], products[index]);
            }
        }
    }
    subgroupBarrier();
    for (var index = 0u; index < SHORT * LONG; index++) {
        let at = first_sum(thread) + index / LONG * SIDE * PITCH + index % LONG * SIDE;
        coopStoreT(products[index], &sums[at / PACKED], PITCH / PACKED);
    }
    subgroupBarrier();
    let own = own_sums(thread);
    return mat4x4(get_sums(own), get_sums(own + PITCH), get_sums(own + 2u * PITCH), get_sums(own + 3u * PITCH));
}

// Each column of `w` has one factor of four rows.
fn add_terms(low: vec4<f32>, high: vec4<f32>, w: mat4x4<f32>, member: u32, totals: vec4<f32>) -> vec4<f32> {
    let at = member * FACTORS + vec4(0u, 1u, 2u, 3u) % FACTORS;
    let x = vec4(member_factors[at.x], member_factors[at.y], member_factors[at.z], member_factors[at.w]);
    let rows = transpose(w);
    let terms = vec4(
        term_of(low.x, high.x, rows[0], x),
        term_of(low.y, high.y, rows[1], x),
        term_of(low.z, high.z, rows[2], x),
        term_of(low.w, high.w, rows[3], x),
    );
    return fma(terms, x.xxxx, totals);
}

fn add_piece(w: ptr<function, Weights>, factors: mat4x4<f32>, piece: u32, thread: u32, totals: mat4x4<f32>) -> mat4x4<f32> {
    let low = multiply(w, piece, 0u, select(LONG, SHORT, HALVES), thread);
    var high = low;
    if HALVES {
        high = multiply(w, piece, SHORT, SHORT, thread);
    }
    let member = piece * PIECE + thread % 32u / 8u;
    return mat4x4(
        add_terms(low[0], high[0], factors, member, totals[0]),
        add_terms(low[1], high[1], factors, member + 4u, totals[1]),
        add_terms(low[2], high[2], factors, member + 8u, totals[2]),
        add_terms(low[3], high[3], factors, member + 12u, totals[3]),
    );
}

fn four_factors(factor: u32, thread: u32) -> vec4<f32> {
    let at = factor % FACTORS * ROWS + thread / 32u * 32u + thread % 8u * 4u;
    return vec4(row_factors[at], row_factors[at + 1u], row_factors[at + 2u], row_factors[at + 3u]);
}

fn add_run(task: Task, w: ptr<function, Weights>, totals: ptr<function, Totals>, thread: u32) {
    let factors = mat4x4(four_factors(0u, thread), four_factors(1u, thread), four_factors(2u, thread), four_factors(3u, thread));
    (*totals)[0] = add_piece(w, factors, 0u, thread, (*totals)[0]);
    if task.count > PIECE {
        (*totals)[1] = add_piece(w, factors, 1u, thread, (*totals)[1]);
    }
    if task.count > 2u * PIECE {
        (*totals)[2] = add_piece(w, factors, 2u, thread, (*totals)[2]);
    }
    if task.count > 3u * PIECE {
        (*totals)[3] = add_piece(w, factors, 3u, thread, (*totals)[3]);
    }
}

// Through workgroup memory once more, so that neighbouring threads write neighbouring rows. All the
// loads come first, since the compiler must assume that a store changes what they read.
fn store_piece(task: Task, piece: u32, thread: u32, totals: mat4x4<f32>) {
    let own = own_sums(thread);
    subgroupBarrier();
    set_sums(own, totals[0]);
    set_sums(own + PITCH, totals[1]);
    set_sums(own + 2u * PITCH, totals[2]);
    set_sums(own + 3u * PITCH, totals[3]);
    subgroupBarrier();
    if thread >= task.rows || piece * PIECE >= task.count {
        return;
    }
    var members: array<u32, PIECE>;
    var addends: array<vec2<f32>, PIECE>;
    for (var index = 0u; index < PIECE; index++) {
        members[index] = member_of(task, min(piece * PIECE + index, task.count - 1u));
        addends[index] = fetch_addend(task, members[index], task.first_row + thread);
    }
    for (var index = 0u; index < PIECE; index++) {
        if piece * PIECE + index < task.count {
            let total = get_sum(first_sum(thread) + index * PITCH + thread % 32u);
            store_with(task, members[index], task.first_row + thread, total, addends[index]);
        }
    }
}

@compute @workgroup_size(THREADS)
fn matmul(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, TILE);
    load_codebook(thread);
    // Past the last row or member a thread loads the last again, and stores nothing.
    let input = rounded_at(member_of(task, min(thread / 2u, task.count - 1u)));
    var totals: Totals;
    var even: Weights;
    var odd: Weights;
    // Each run is fetched while the one before it is multiplied.
    var factors = load_pair(&even, &odd, decode_pair(task, 0u, thread), thread);
    share(0u, factors, fetch_input(input, 0u, thread), thread);
    for (var run = 0u; run < arguments.runs; run += 2u) {
        let second = fetch_input(input, run + 1u, thread);
        add_run(task, &even, &totals, thread);
        if run + 1u == arguments.runs {
            break;
        }
        share(1u, factors, second, thread);
        let next = fetch_input(input, run + 2u, thread);
        let decoded = decode_pair(task, run + 2u, thread);
        add_run(task, &odd, &totals, thread);
        factors = load_pair(&even, &odd, decoded, thread);
        share(0u, factors, next, thread);
    }
    store_piece(task, 0u, thread, totals[0]);
    store_piece(task, 1u, thread, totals[1]);
    store_piece(task, 2u, thread, totals[2]);
    store_piece(task, 3u, thread, totals[3]);
}
