// Some rows of a quantized expert times the rounded inputs of a few members. The lanes are those of
// `matvec`, but each keeps its run of four rows in registers, and the members pass by. So the weights
// are read and decoded once. The terms of two members are added up side by side.

// The most members.
const FEW_TOKENS: u32 = 8u;

var<workgroup> member_scales: array<f32, 2u * MOST_LANES>;

// Past the last member it is the last again.
fn rounded_run(task: Task, index: u32, run: u32) -> Rounded {
    let at = rounded_at(member_of(task, min(index, task.count - 1u))) + 3u * run;
    return Rounded(rounded[at], rounded[at + 1u], bitcast<vec4<f32>>(rounded[at + 2u]));
}

@compute @workgroup_size(THREADS)
fn few(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, FEW_TOKENS);
    if task.count == 0u {
        return;
    }
    load_codebook(thread);
    let lanes = 1u << lane_shift();
    let height = 4u * (THREADS / lanes);
    // A thread adds up one row, for the first or for the second of each pair of members.
    let side = thread / height;
    let row = thread % height;
    var totals = vec4(0.0);
    for (var first_run = 0u; first_run < arguments.runs; first_run += lanes) {
        let lane = find_lane(task, first_run, thread);
        let rows = lane.team + lane.teams * vec4(0u, 1u, 2u, 3u);
        var next = rounded_run(task, 0u, first_run + lane.input);
        let w = decode_four(task, lane, rows);
        for (var index = 0u; index < task.count; index++) {
            let x = next;
            next = rounded_run(task, index + 1u, first_run + lane.input);
            set_four_terms(lane, index % 2u * height + rows, w, x, Run(sixteen_bytes(x.low), sixteen_bytes(x.high)));
            if lane.team == 0u {
                member_scales[index % 2u * lanes + thread] = x.factors.x;
            }
            if index % 2u == 0u && index + 1u < task.count {
                continue;
            }
            workgroupBarrier();
            if side <= index % 2u {
                var total = totals[index / 2u];
                for (var first = 0u; first < min(lanes, arguments.runs - first_run); first += 8u) {
                    for (var step = 0u; step < 8u; step++) {
                        total = fma(terms[thread * (lanes + 1u) + first + step], member_scales[side * lanes + first + step], total);
                    }
                }
                totals = select(totals, vec4(total), vec4(index / 2u) == vec4(0u, 1u, 2u, 3u));
            }
            workgroupBarrier();
        }
    }
    if side < 2u && row < task.rows {
        for (var index = side; index < task.count; index += 2u) {
            store(task, member_of(task, index), task.first_row + row, totals[index / 2u]);
        }
    }
}
