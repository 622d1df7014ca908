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
        for (var index = thread; index < runs * 8u; index += THREADS) {
            inputs[index + index / 8u] = input4(input + first_run * 32u + index * 4u);
        }
        workgroupBarrier();
        if lane < runs {
            let x = input_run(lane * 9u);
            for (var row = thread >> shift; row < rows; row += teams) {
                let run = (first_row + row) * arguments.runs + first_run + lane;
                sums[row * (lanes + 1u) + lane] = run_sum(decode(task.planes, run), x);
            }
        }
        workgroupBarrier();
        if thread < rows {
            for (var run = 0u; run < runs; run++) {
                total = add_run(total, sums[thread * (lanes + 1u) + run]);
            }
        }
    }
    if thread < rows {
        arena[output_row(task.first, group) + first_row + thread] = total;
    }
}
