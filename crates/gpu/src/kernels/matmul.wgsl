// A tile of `2 * THREADS` rows times up to TILE vectors. Bound by arithmetic.
//
// A thread decodes one run of each of its two rows into registers, and takes it through every
// vector of the tile. The vectors' runs lie in workgroup memory, where all threads read the same
// address. A tile with few vectors costs only those.

var<workgroup> inputs: array<vec4<f32>, TILE * 8u>;
var<workgroup> input_rows: array<u32, TILE>;

fn member(task: Task, index: u32) -> u32 {
    if arguments.jobs == NONE {
        return task.first + index;
    }
    return control[arguments.sorted_picks + task.first + index];
}

@compute @workgroup_size(THREADS)
fn matmul(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, TILE);
    if thread < task.count {
        input_rows[thread] = input_row(member(task, thread));
    }
    // Threads past the last row repeat it, since they must still reach the barriers.
    let rows = group.x * 2u * THREADS + thread + vec2(0u, THREADS);
    let first_runs = min(rows, vec2(arguments.rows - 1u)) * arguments.runs;

    var totals: array<vec2<f32>, TILE>;
    for (var run = 0u; run < arguments.runs; run++) {
        let upper = decode(task.planes, first_runs.x + run);
        let lower = decode(task.planes, first_runs.y + run);
        workgroupBarrier();
        for (var index = thread; index < task.count * 8u; index += THREADS) {
            inputs[index] = input4(input_rows[index / 8u] + run * 32u + index % 8u * 4u);
        }
        workgroupBarrier();
        for (var index = 0u; index < task.count; index++) {
            let x = input_run(index * 8u);
            let total = totals[index];
            totals[index] = vec2(
                add_run(total.x, run_sum(upper, x)),
                add_run(total.y, run_sum(lower, x)),
            );
        }
    }
    for (var index = 0u; index < task.count; index++) {
        let output = output_row(member(task, index), group);
        if rows.x < arguments.rows {
            arena[output + rows.x] = totals[index].x;
        }
        if rows.y < arguments.rows {
            arena[output + rows.y] = totals[index].y;
        }
    }
}
