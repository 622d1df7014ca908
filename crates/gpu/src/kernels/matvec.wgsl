// A matrix times one vector for each workgroup row. Bound by reading the weights.
//
// `lanes` threads take a run each, so that together they read a stretch of one row. Each keeps its
// run of the input in registers for `depth` rows. One thread a row then adds up the runs.

// A ninth vector after each run keeps the lanes on different memory banks; so does the odd stride
// of the sums.
var<workgroup> inputs: array<vec4<f32>, MOST_LANES * 9u>;
var<workgroup> sums: array<f32, MOST_DEPTH * (THREADS + THREADS / FEWEST_LANES)>;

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
