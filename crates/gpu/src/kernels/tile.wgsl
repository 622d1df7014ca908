// What the two tiled products share. A workgroup takes ROWS rows through up to TILE members, and a
// thread eight rows through four members, with all 32 totals in registers. Its rows are LANES
// apart, so that neighbouring threads read neighbouring addresses.
//
// Past the last row or member a thread loads the last again, and stores nothing.

const LANES = ROWS / 8u;

fn first_member(thread: u32) -> u32 {
    return thread / LANES * 4u;
}

// Each column of `upper` and of `lower` belongs to one member.
fn store_tile(task: Task, thread: u32, upper: mat4x4<f32>, lower: mat4x4<f32>) {
    let index = first_member(thread);
    store_member(task, index, thread % LANES, upper[0], lower[0]);
    store_member(task, index + 1u, thread % LANES, upper[1], lower[1]);
    store_member(task, index + 2u, thread % LANES, upper[2], lower[2]);
    store_member(task, index + 3u, thread % LANES, upper[3], lower[3]);
}

fn store_member(task: Task, index: u32, lane: u32, upper: vec4<f32>, lower: vec4<f32>) {
    if index >= task.count {
        return;
    }
    let member = member_of(task, index);
    for (var step = 0u; step < 8u; step++) {
        let row = lane + LANES * step;
        if row < task.rows {
            let result = select(upper[step % 4u], lower[step % 4u], step >= 4u);
            store(task, member, task.first_row + row, result);
        }
    }
}
