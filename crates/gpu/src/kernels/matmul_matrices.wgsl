// The tiled product of quantized weights and rounded inputs, on the matrix units. Bytes are exact as
// f16, and so are a run's sums as f32, in any order. So this gives the bits of the byte products.
//
// A thread decodes one row's run. Its subgroup takes those 32 rows through the members, a piece of 16
// at a time. WGSL cannot reach into a matrix, so each run's sums come back through workgroup memory,
// which bounds the kernel. A thread gets four neighbouring rows for every fourth member.

// `operands` has [member][run], and then [row][half a run]. `sums` has [subgroup][member of a piece][row].
// The gaps keep the lines of a matrix on different memory banks. NVIDIA's driver runs two workgroups
// side by side only if each has under 24 KiB.
const PITCH = 40u;
const HALF_PITCH = 24u;
const OPERAND_HALVES = TILE * PITCH + ROWS * HALF_PITCH;
const PIECE = 16u;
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

// Two neighbouring runs share most of their loads. Past the last pair it is the last again.
fn decode_pair(task: Task, row: u32, pair: u32) -> array<Quants, 2> {
    let even = min(pair, (arguments.runs - 1u) / 2u) * 2u;
    let odd = select(even + 1u, min(even + 1u, arguments.runs - 1u), BLOCK_RUNS == 1u);
    return array(decode(task.planes, run_of(row, even)), decode(task.planes, run_of(row, odd)));
}

fn load_half_run(w: ptr<function, Weights>, half: u32, bytes: vec4<u32>, thread: u32) {
    subgroupBarrier();
    share_sixteen(TILE * PITCH / 4u + thread * (HALF_PITCH / 4u), bytes);
    subgroupBarrier();
    for (var index = 0u; index < LONG * SHORT; index++) {
        let across = index / SHORT;
        let at = TILE * PITCH + (thread / 32u * 32u + across * SIDE) * HALF_PITCH + index % SHORT * SIDE;
        (*w)[across * LONG + half * SHORT + index % SHORT] = coopLoad<Right>(&operands[at / PACKED], HALF_PITCH / PACKED);
    }
}

fn share(w: ptr<function, Weights>, row: Quants, input: Input, thread: u32) {
    load_half_run(w, 0u, row.low, thread);
    load_half_run(w, 1u, row.high, thread);
    workgroupBarrier();
    share_sixteen(thread / 2u * (PITCH / 4u) + thread % 2u * 4u, input.bytes);
    for (var factor = 0u; factor < FACTORS; factor++) {
        row_factors[factor * ROWS + thread] = row.factors[factor];
        if thread % 2u == 0u {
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

// Through workgroup memory once more, so that neighbouring threads write neighbouring rows.
fn store_piece(task: Task, piece: u32, thread: u32, totals: mat4x4<f32>) {
    let own = own_sums(thread);
    subgroupBarrier();
    set_sums(own, totals[0]);
    set_sums(own + PITCH, totals[1]);
    set_sums(own + 2u * PITCH, totals[2]);
    set_sums(own + 3u * PITCH, totals[3]);
    subgroupBarrier();
    if thread < task.rows {
        for (var index = piece * PIECE; index < min(task.count, (piece + 1u) * PIECE); index++) {
            let total = get_sum(first_sum(thread) + index % PIECE * PITCH + thread % 32u);
            store(task, member_of(task, index), task.first_row + thread, total);
        }
    }
}

@compute @workgroup_size(THREADS)
fn matmul(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, TILE);
    load_codebook(thread);
    // Past the last row or member a thread loads the last again, and stores nothing.
    let row = task.first_row + min(thread, task.rows - 1u);
    let input = rounded_at(member_of(task, min(thread / 2u, task.count - 1u)));
    var totals: Totals;
    var w: Weights;
    // Each run is fetched while the one before it is multiplied.
    var decoded = decode_pair(task, row, 0u);
    share(&w, decoded[0], fetch_input(input, 0u, thread), thread);
    for (var run = 0u; run < arguments.runs; run += 2u) {
        let odd = fetch_input(input, run + 1u, thread);
        add_run(task, &w, &totals, thread);
        if BLOCK_RUNS == 1u && run + 1u == arguments.runs {
            break;
        }
        share(&w, decoded[1], odd, thread);
        let even = fetch_input(input, run + 2u, thread);
        decoded = decode_pair(task, row, run / 2u + 1u);
        add_run(task, &w, &totals, thread);
        share(&w, decoded[0], even, thread);
    }
    store_piece(task, 0u, thread, totals[0]);
    store_piece(task, 1u, thread, totals[1]);
    store_piece(task, 2u, thread, totals[2]);
    store_piece(task, 3u, thread, totals[3]);
}
