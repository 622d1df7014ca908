// The tiled product in floats, for a dense matrix of few rows, like a router. Its tiles are small so
// that there are many, and it is bound by one tile's time. For each run, half of the threads load a
// row each and the others the inputs, a run ahead. A thread takes four rows through four members.

// Rows and members in a tile.
const SIDE: u32 = 32u;

// One run as eight quads of floats: [quad][row] and [member][quad]. The gap keeps the members on
// different memory banks.
var<workgroup> decoded: array<vec4<f32>, 8u * SIDE>;
var<workgroup> inputs: array<vec4<f32>, SIDE * 9u>;

// Past the last member a thread loads the last again.
fn four_inputs(task: Task, first: u32, column: u32) -> mat4x4<f32> {
    let members = task.first + min(first + vec4(0u, 4u, 8u, 12u), vec4(task.count - 1u)) * member_step();
    return mat4x4(
        arena4(input_at(members.x) + column),
        arena4(input_at(members.y) + column),
        arena4(input_at(members.z) + column),
        arena4(input_at(members.w) + column),
    );
}

fn fetch(task: Task, run: u32, thread: u32) -> Run {
    if thread < SIDE {
        return float_run(task, (task.first_row + min(thread, task.rows - 1u)) * arguments.runs + run);
    }
    let first = (thread - SIDE) / 8u;
    let column = run * 32u + thread % 8u * 4u;
    return Run(four_inputs(task, first, column), four_inputs(task, first + 16u, column));
}

fn share(fetched: mat4x4<f32>, half: u32, thread: u32) {
    for (var index = 0u; index < 4u; index++) {
        if thread < SIDE {
            decoded[(4u * half + index) * SIDE + thread] = fetched[index];
        } else {
            inputs[(16u * half + 4u * index + (thread - SIDE) / 8u) * 9u + thread % 8u] = fetched[index];
        }
    }
}

@compute @workgroup_size(THREADS)
fn narrow(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, SIDE);
    // Its rows and its members are eight apart.
    let row = slice_of(thread);
    let member = eight_of(thread);
    var totals = mat4x4<f32>();
    var fetched = fetch(task, 0u, thread);
    for (var run = 0u; run < arguments.runs; run++) {
        share(fetched.low, 0u, thread);
        share(fetched.high, 1u, thread);
        workgroupBarrier();
        fetched = fetch(task, min(run + 1u, arguments.runs - 1u), thread);
        var terms = mat4x4<f32>();
        for (var quad = 0u; quad < 8u; quad++) {
            let w = quad * SIDE + row;
            let x = member * 9u + quad;
            terms = chain_tile(
                mat4x4(decoded[w], decoded[w + 8u], decoded[w + 16u], decoded[w + 24u]),
                mat4x4(inputs[x], inputs[x + 72u], inputs[x + 144u], inputs[x + 216u]),
                terms,
            );
        }
        totals = add_float_terms(totals, terms);
        workgroupBarrier();
    }
    // The results move up as they are stored, as in `store_tile`.
    for (var index = member; index < task.count; index += 8u) {
        var next = totals[0];
        for (var at = row; at < task.rows; at += 8u) {
            store(task, member_of(task, index), task.first_row + at, next.x);
            next = next.yzww;
        }
        totals = mat4x4(totals[1], totals[2], totals[3], totals[3]);
    }
}
