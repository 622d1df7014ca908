// A matrix times one vector for each workgroup row. Bound by reading the weights.
//
// `lanes` threads take a run each, so that together they read a stretch of one row. Each keeps its
// run of the input in registers for `depth` rows. One thread a row then adds up the runs.

// A ninth vector after each run keeps the lanes on different memory banks; so does the odd stride
// of the sums.
var<workgroup> inputs: array<vec4<f32>, MOST_LANES * 9u>;
var<workgroup> sums: array<f32, MOST_DEPTH * (THREADS + THREADS / FEWEST_LANES)>;

fn input_run(at: u32) -> Run {
    return Run(
        mat4x4(inputs[at], inputs[at + 1u], inputs[at + 2u], inputs[at + 3u]),
        mat4x4(inputs[at + 4u], inputs[at + 5u], inputs[at + 6u], inputs[at + 7u]),
    );
}

fn chain4(w: vec4<f32>, x: vec4<f32>, sum: f32) -> f32 {
    return fma(w.w, x.w, fma(w.z, x.z, fma(w.y, x.y, fma(w.x, x.x, sum))));
}

fn chain16(w: mat4x4<f32>, x: mat4x4<f32>, sum: f32) -> f32 {
    return chain4(w[3], x[3], chain4(w[2], x[2], chain4(w[1], x[1], chain4(w[0], x[0], sum))));
}

fn run_sum(w: Run, x: Run) -> f32 {
    return chain16(w.high, x.high, chain16(w.low, x.low, 0.0));
}

fn add_run(total: f32, sum: f32) -> f32 {
    return fma(sum, arguments.one, total);
}

@compute @workgroup_size(THREADS)
fn matvec(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, 1u);
    if task.count == 0u {
        return;
    }
    let lanes = arguments.lanes;
    let lane = thread & (lanes - 1u);
    let shift = countTrailingZeros(lanes);
    let teams = THREADS >> shift;
    let first_row = group.x * teams * arguments.depth;
    let rows = min(teams * arguments.depth, arguments.rows - first_row);
    let input = input_row(task.first);

    var total = 0.0;
    for (var first_run = 0u; first_run < arguments.runs; first_run += lanes) {
        let runs = min(lanes, arguments.runs - first_run);
        // Past the last row or run a thread decodes the last again.
        let lane_run = first_row * arguments.runs + first_run + min(lane, runs - 1u);
        var row = thread >> shift;

        // A small product is bound by latency, so all its loads start before any is needed.
        let quads = thread + THREADS * vec4(0u, 1u, 2u, 3u);
        let at = input + first_run * 32u + 4u * min(quads, vec4(runs * 8u - 1u));
        var x = mat4x4<f32>();
        x[0] = input4(at.x);
        if lanes > FEWEST_LANES {
            x = mat4x4(x[0], input4(at.y), input4(at.z), input4(at.w));
        }
        var w = decode(task.planes, lane_run + min(row, rows - 1u) * arguments.runs);
        let places = quads + quads / 8u;
        inputs[places.x] = x[0];
        if lanes > FEWEST_LANES {
            inputs[places.y] = x[1];
            inputs[places.z] = x[2];
            inputs[places.w] = x[3];
        }
        workgroupBarrier();

        let run = input_run(lane * 9u);
        loop {
            sums[row * (lanes + 1u) + lane] = select(0.0, run_sum(w, run), lane < runs);
            row += teams;
            if row >= rows {
                break;
            }
            w = decode(task.planes, lane_run + row * arguments.runs);
        }
        workgroupBarrier();

        if thread < rows {
            // The zeros past the last run change nothing.
            for (var first = 0u; first < runs; first += FEWEST_LANES) {
                for (var step = 0u; step < FEWEST_LANES; step++) {
                    total = add_run(total, sums[thread * (lanes + 1u) + first + step]);
                }
            }
        }
    }
    if thread < rows {
        arena[output_row(task.first, group) + first_row + thread] = total;
    }
}
