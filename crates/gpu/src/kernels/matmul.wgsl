// A tile of THREADS rows times up to TILE vectors. Bound by arithmetic.
//
// For each run, a thread decodes one row's weights into workgroup memory, beside the vectors' runs.
// It then takes eight rows through four vectors, with all 32 sums in registers. Its rows are LANES
// apart, so that neighbouring threads read neighbouring addresses.

const LANES = THREADS / 8u;

// One run as eight quads of floats: [vector][quad] and [quad][row].
var<workgroup> inputs: array<vec4<f32>, TILE * 8u>;
var<workgroup> decoded: array<vec4<f32>, 8u * THREADS>;

fn member(task: Task, index: u32) -> u32 {
    if arguments.jobs == NONE {
        return task.first + index;
    }
    return control[arguments.sorted_picks + task.first + index];
}

fn share_sixteen(at: u32, w: mat4x4<f32>) {
    decoded[at] = w[0];
    decoded[at + THREADS] = w[1];
    decoded[at + 2u * THREADS] = w[2];
    decoded[at + 3u * THREADS] = w[3];
}

// Four links of four rows' chains; each column of `w` has one weight of each.
fn chain_rows(w: mat4x4<f32>, x: vec4<f32>, sums: vec4<f32>) -> vec4<f32> {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sums))));
}

// Each column of `x` and of `sums` belongs to one vector.
fn chain_tile(at: u32, x: mat4x4<f32>, sums: mat4x4<f32>) -> mat4x4<f32> {
    let w = transpose(mat4x4(
        decoded[at],
        decoded[at + LANES],
        decoded[at + 2u * LANES],
        decoded[at + 3u * LANES],
    ));
    return mat4x4(
        chain_rows(w, x[0], sums[0]),
        chain_rows(w, x[1], sums[1]),
        chain_rows(w, x[2], sums[2]),
        chain_rows(w, x[3], sums[3]),
    );
}

fn add_runs(totals: mat4x4<f32>, sums: mat4x4<f32>) -> mat4x4<f32> {
    let one = vec4(arguments.one);
    return mat4x4(
        fma(sums[0], one, totals[0]),
        fma(sums[1], one, totals[1]),
        fma(sums[2], one, totals[2]),
        fma(sums[3], one, totals[3]),
    );
}

fn store(group: vec3<u32>, task: Task, index: u32, row: u32, upper: vec4<f32>, lower: vec4<f32>) {
    if index >= task.count {
        return;
    }
    let output = output_row(member(task, index), group);
    for (var step = 0u; step < 4u; step++) {
        let rows = row + LANES * vec2(step, step + 4u);
        if rows.x < arguments.rows {
            arena[output + rows.x] = upper[step];
        }
        if rows.y < arguments.rows {
            arena[output + rows.y] = lower[step];
        }
    }
}

@compute @workgroup_size(THREADS)
fn matmul(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, TILE);
    // Past the last row or vector a thread loads the last again, and stores nothing.
    let first_run = min(group.x * THREADS + thread, arguments.rows - 1u) * arguments.runs;
    let input = input_row(member(task, min(thread / 4u, task.count - 1u))) + thread % 4u * 8u;
    let lane = thread % LANES;
    let vector = thread / LANES * 4u;

    var upper = mat4x4<f32>();
    var lower = mat4x4<f32>();
    for (var run = 0u; run < arguments.runs; run++) {
        let first = input4(input + run * 32u);
        let second = input4(input + run * 32u + 4u);
        let w = decode(task.planes, first_run + run);
        workgroupBarrier();
        inputs[2u * thread] = first;
        inputs[2u * thread + 1u] = second;
        share_sixteen(thread, w.low);
        share_sixteen(thread + 4u * THREADS, w.high);
        workgroupBarrier();
        if vector < task.count {
            var upper_sums = mat4x4<f32>();
            var lower_sums = mat4x4<f32>();
            for (var quad = 0u; quad < 8u; quad++) {
                let at = vector * 8u + quad;
                let x = mat4x4(inputs[at], inputs[at + 8u], inputs[at + 16u], inputs[at + 24u]);
                upper_sums = chain_tile(quad * THREADS + lane, x, upper_sums);
                lower_sums = chain_tile(quad * THREADS + 4u * LANES + lane, x, lower_sums);
            }
            upper = add_runs(upper, upper_sums);
            lower = add_runs(lower, lower_sums);
        }
    }
    let row = group.x * THREADS + lane;
    store(group, task, vector, row, upper[0], lower[0]);
    store(group, task, vector + 1u, row, upper[1], lower[1]);
    store(group, task, vector + 2u, row, upper[2], lower[2]);
    store(group, task, vector + 3u, row, upper[3], lower[3]);
}
