// Some rows of a matrix times one member's input. Bound by reading the weights, or if there are few
// by the latency of that; so the first loads of the weights start before the input is ready.
//
// A team of lanes takes a run each, so that together they read a stretch of one row. Each keeps its
// run of the input in registers for all its rows. One thread a row then adds up the terms.

// The odd stride of the rows keeps the threads that add them on different memory banks.
var<workgroup> terms: array<f32, MOST_DEPTH * (THREADS + THREADS / FEWEST_LANES)>;
var<workgroup> scales: array<f32, MOST_LANES>;
var<workgroup> inputs: array<Rounded, MOST_LANES>;

struct Lane {
    index: u32,
    lanes: u32,
    team: u32,
    teams: u32,
    // Its run in the stretch, and in the task's first row. Past the end it is the last again.
    input: u32,
    run: u32,
}

fn set_term(lane: Lane, row: u32, term: f32) {
    terms[row * (lane.lanes + 1u) + lane.index] = select(0.0, term, lane.index == lane.input);
}

// Four rows at a time, so that their loads are under way together.
fn integer_terms(task: Task, stretch: Stretch, lane: Lane, thread: u32) {
    let fetched = fetch(stretch, thread);
    var x: Rounded;
    for (var first = 0u; first < task.rows; first += 4u * lane.teams) {
        let rows = first + lane.team + lane.teams * vec4(0u, 1u, 2u, 3u);
        let runs = lane.run + min(rows, vec4(task.rows - 1u)) * arguments.runs;
        let a = decode(task.planes, runs.x);
        let b = decode(task.planes, runs.y);
        let c = decode(task.planes, runs.z);
        let d = decode(task.planes, runs.w);
        if first == 0u {
            stage(stretch, thread, fetched);
            if lane.team == 0u {
                let own = round_run(staged_run(lane.input));
                inputs[thread] = own;
                scales[thread] = own.factors.x;
            }
            workgroupBarrier();
            x = inputs[lane.index];
        }
        set_term(lane, rows.x, integer_term(a, x));
        set_term(lane, rows.y, integer_term(b, x));
        set_term(lane, rows.z, integer_term(c, x));
        set_term(lane, rows.w, integer_term(d, x));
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
    let shift = firstLeadingBit(clamp(arguments.runs, FEWEST_LANES, MOST_LANES) - 1u) + 1u;
    let lanes = 1u << shift;
    let index = thread & (lanes - 1u);
    let factor = input_factor(task.first, thread);
    let kept = select(NONE, kept_at(task.first), group.y == 0u);

    var total = 0.0;
    for (var first_run = 0u; first_run < arguments.runs; first_run += lanes) {
        let runs = min(lanes, arguments.runs - first_run);
        let stretch = Stretch(task.first, first_run, runs, factor, kept);
        let input = min(index, runs - 1u);
        let run = task.first_row * arguments.runs + first_run + input;
        let lane = Lane(index, lanes, thread >> shift, THREADS >> shift, input, run);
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
