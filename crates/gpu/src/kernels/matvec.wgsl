// Some rows of a matrix times one member's input. Bound by reading the weights, or if there are few
// by the latency of that; so the first loads of the weights start before the input is ready.
//
// A team of lanes takes a run each, so that together they read a stretch of one row. Each keeps its
// run of the input in registers for all its rows. One thread a row then adds up the terms.

// The odd stride of the rows keeps the threads that add them on different memory banks.
var<workgroup> terms: array<f32, MOST_DEPTH * (THREADS + THREADS / FEWEST_LANES)>;

struct Lane {
    index: u32,
    lanes: u32,
    team: u32,
    teams: u32,
    // Its run in the stretch, and in the task's first row. Past the end it is the last again.
    input: u32,
    run: u32,
}

// The logarithm of the lanes in a team.
fn lane_shift() -> u32 {
    return firstLeadingBit(clamp(arguments.runs, FEWEST_LANES, MOST_LANES) - 1u) + 1u;
}

fn find_lane(task: Task, first_run: u32, thread: u32) -> Lane {
    let shift = lane_shift();
    let index = thread & ((1u << shift) - 1u);
    let input = min(index, arguments.runs - first_run - 1u);
    let run = task.first_row * arguments.runs + first_run + input;
    return Lane(index, 1u << shift, thread >> shift, THREADS >> shift, input, run);
}

fn set_term(lane: Lane, row: u32, term: f32) {
    terms[row * (lane.lanes + 1u) + lane.index] = select(0.0, term, lane.index == lane.input);
}

fn raised_sixteen(bytes: vec4<u32>) -> mat4x4<f32> {
    return mat4x4(raised_bytes(bytes.x), raised_bytes(bytes.y), raised_bytes(bytes.z), raised_bytes(bytes.w));
}

fn sixteen_bytes(bytes: vec4<u32>) -> mat4x4<f32> {
    let raised = raised_sixteen(bytes);
    return mat4x4(raised[0] - RAISE, raised[1] - RAISE, raised[2] - RAISE, raised[3] - RAISE);
}

// `bytes` are those of `x`. Without byte products the sums are made in floats, where they are as
// exact: every one is a whole number under 2^24. They start from what the weights' raise will add.
fn exact_term(w: Quants, x: Rounded, bytes: Run) -> f32 {
    if BYTE_PRODUCTS {
        return integer_term(w, x);
    }
    let high = chain16(raised_sixteen(w.high), bytes.high, -RAISE * select(x.factors.y, x.factors.w, HALVES));
    let low = chain16(raised_sixteen(w.low), bytes.low, select(high, -RAISE * x.factors.z, HALVES));
    return term_of(low, high, w.factors, x.factors);
}

fn set_four_terms(lane: Lane, rows: vec4<u32>, w: array<Quants, 4>, x: Rounded, bytes: Run) {
    set_term(lane, rows.x, exact_term(w[0], x, bytes));
    set_term(lane, rows.y, exact_term(w[1], x, bytes));
    set_term(lane, rows.z, exact_term(w[2], x, bytes));
    set_term(lane, rows.w, exact_term(w[3], x, bytes));
}

fn decode_four(task: Task, lane: Lane, rows: vec4<u32>) -> array<Quants, 4> {
    let runs = lane.run + min(rows, vec4(task.rows - 1u)) * arguments.runs;
    return array(decode(task.planes, runs.x), decode(task.planes, runs.y), decode(task.planes, runs.z), decode(task.planes, runs.w));
}

// Four rows at a time, so that their loads are under way together.
fn integer_terms(task: Task, stretch: Stretch, lane: Lane, thread: u32) {
    let fetched = fetch(stretch, thread);
    var x: Rounded;
    var bytes: Run;
    for (var first = 0u; first < task.rows; first += 4u * lane.teams) {
        let rows = first + lane.team + lane.teams * vec4(0u, 1u, 2u, 3u);
        let w = decode_four(task, lane, rows);
        if first == 0u {
            stage(stretch, thread, fetched);
            round_stretch(stretch, thread);
            x = Rounded(rounded_half(2u * lane.index), rounded_half(2u * lane.index + 1u), factors_of(lane.index));
            bytes = Run(sixteen_bytes(x.low), sixteen_bytes(x.high));
        }
        set_four_terms(lane, rows, w, x, bytes);
    }
}

fn chain16(w: mat4x4<f32>, x: mat4x4<f32>, sum: f32) -> f32 {
    return chain4(w[3], x[3], chain4(w[2], x[2], chain4(w[1], x[1], chain4(w[0], x[0], sum))));
}

fn float_terms(task: Task, stretch: Stretch, lane: Lane, thread: u32) {
    let fetched = fetch(stretch, thread);
    var x: Run;
    for (var first = 0u; first < task.rows; first += lane.teams) {
        let row = first + lane.team;
        let w = float_run(task, lane.run + min(row, task.rows - 1u) * arguments.runs);
        if first == 0u {
            stage(stretch, thread, fetched);
            if lane.team == 0u {
                scales[thread] = arguments.one;
            }
            x = staged_run(lane.input);
        }
        set_term(lane, row, chain16(w.high, x.high, chain16(w.low, x.low, 0.0)));
    }
}

@compute @workgroup_size(THREADS)
fn matvec(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, 1u);
    if task.count == 0u {
        return;
    }
    load_codebook(thread);
    let lanes = 1u << lane_shift();
    let kept = select(NONE, kept_at(task.first), group.y == 0u);

    var total = 0.0;
    for (var first_run = 0u; first_run < arguments.runs; first_run += lanes) {
        let runs = min(lanes, arguments.runs - first_run);
        let stretch = Stretch(task.first, first_run, runs, kept);
        let lane = find_lane(task, first_run, thread);
        if INTEGERS && !has_floats(task) {
            integer_terms(task, stretch, lane, thread);
        } else if FLOATS || !INTEGERS {
            float_terms(task, stretch, lane, thread);
        }
        workgroupBarrier();

        if thread < task.rows {
            // The zeros past the last run change nothing.
            for (var first = 0u; first < runs; first += 8u) {
                for (var step = 0u; step < 8u; step++) {
                    total = fma(terms[thread * (lanes + 1u) + first + step], scales[first + step], total);
                }
            }
        }
    }
    if thread < task.rows {
        store(task, task.first, task.first_row + thread, total);
    }
}
