// The tiled product in floats. Bound by arithmetic. For each run, a thread decodes one row's weights
// into workgroup memory, beside the members' inputs.

// One run as eight quads of floats: [member][quad] and [quad][row].
var<workgroup> inputs: array<vec4<f32>, TILE * 8u>;
var<workgroup> decoded: array<vec4<f32>, 8u * ROWS>;

fn share_sixteen(at: u32, w: mat4x4<f32>) {
    decoded[at] = w[0];
    decoded[at + ROWS] = w[1];
    decoded[at + 2u * ROWS] = w[2];
    decoded[at + 3u * ROWS] = w[3];
}

fn four_rows(at: u32) -> mat4x4<f32> {
    return mat4x4(decoded[at], decoded[at + LANES], decoded[at + 2u * LANES], decoded[at + 3u * LANES]);
}

@compute @workgroup_size(THREADS)
fn matmul(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, TILE);
    load_codebook(thread);
    let first_run = (task.first_row + min(thread, task.rows - 1u)) * arguments.runs;
    let input = input_at(member_of(task, min(thread / 4u, task.count - 1u))) + thread % 4u * 8u;
    let lane = thread % LANES;

    var upper = mat4x4<f32>();
    var lower = mat4x4<f32>();
    for (var run = 0u; run < arguments.runs; run++) {
        let first = arena4(input + run * 32u);
        let second = arena4(input + run * 32u + 4u);
        if thread < ROWS {
            let w = float_run(task, first_run + run);
            share_sixteen(thread, w.low);
            share_sixteen(thread + 4u * ROWS, w.high);
        }
        inputs[2u * thread] = first;
        inputs[2u * thread + 1u] = second;
        workgroupBarrier();
        if first_member(thread) < task.count {
            var upper_terms = mat4x4<f32>();
            var lower_terms = mat4x4<f32>();
            for (var quad = 0u; quad < 8u; quad++) {
                let at = first_member(thread) * 8u + quad;
                let x = mat4x4(inputs[at], inputs[at + 8u], inputs[at + 16u], inputs[at + 24u]);
                upper_terms = chain_tile(four_rows(quad * ROWS + lane), x, upper_terms);
                lower_terms = chain_tile(four_rows(quad * ROWS + 4u * LANES + lane), x, lower_terms);
            }
            upper = add_float_terms(upper, upper_terms);
            lower = add_float_terms(lower, lower_terms);
        }
        workgroupBarrier();
    }
    store_tile(task, thread, upper, lower);
}
