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

// Four links of four rows' chains; each column of `w` has one weight of each.
fn chain_rows(w: mat4x4<f32>, x: vec4<f32>, sums: vec4<f32>) -> vec4<f32> {
    return fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sums))));
}

// Each column of `x` and of `sums` belongs to one member.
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

fn add_terms(totals: mat4x4<f32>, terms: mat4x4<f32>) -> mat4x4<f32> {
    let one = vec4(arguments.one);
    return mat4x4(
        fma(terms[0], one, totals[0]),
        fma(terms[1], one, totals[1]),
        fma(terms[2], one, totals[2]),
        fma(terms[3], one, totals[3]),
    );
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
                upper_terms = chain_tile(quad * ROWS + lane, x, upper_terms);
                lower_terms = chain_tile(quad * ROWS + 4u * LANES + lane, x, lower_terms);
            }
            upper = add_terms(upper, upper_terms);
            lower = add_terms(lower, lower_terms);
        }
        workgroupBarrier();
    }
    store_tile(task, thread, upper, lower);
}
