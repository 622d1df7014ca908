// What the two tiled products share. A workgroup takes ROWS rows through up to TILE members, and a
// thread eight rows through four members, with all 32 totals in registers. Its rows are LANES
// apart, so that neighbouring threads read neighbouring addresses.
//
// Past the last row or member a thread loads the last again, and stores nothing.

const LANES = ROWS / 8u;

fn first_member(thread: u32) -> u32 {
    return thread / LANES * 4u;
}

// Each column of `upper` and of `lower` belongs to one member. The results move up as they are
// stored, since an index that is not constant would take them out of the registers.
fn store_tile(task: Task, thread: u32, upper: mat4x4<f32>, lower: mat4x4<f32>) {
    var uppers = upper;
    var lowers = lower;
    for (var index = first_member(thread); index < min(task.count, first_member(thread) + 4u); index++) {
        let member = member_of(task, index);
        var next = uppers[0];
        var later = lowers[0];
        for (var row = thread % LANES; row < task.rows; row += LANES) {
            store(task, member, task.first_row + row, next.x);
            next = vec4(next.yzw, later.x);
            later = later.yzww;
        }
        uppers = mat4x4(uppers[1], uppers[2], uppers[3], uppers[3]);
        lowers = mat4x4(lowers[1], lowers[2], lowers[3], lowers[3]);
    }
}
