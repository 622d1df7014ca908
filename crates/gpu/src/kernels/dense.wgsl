// Products of up to four resident matrices, called parts, with the same tokens. The grid's first
// dimension is the tokens, so that workgroups that read the same weights run together. Its second
// is the parts' rows, one part after another.
//
// A lone part may have several groups of its rows, which are the third dimension. A token then has a
// member for each.

struct Arguments {
    // For each part: its planes, its rows, and where its results go.
    quants: vec4<u32>,
    scales: vec4<u32>,
    biases: vec4<u32>,
    rows: vec4<u32>,
    outputs: vec4<u32>,
    // A byte for each part.
    codes: u32,
    // Runs in a row.
    runs: u32,
    // The tokens, and from GROUPS_SHIFT on the groups less one.
    counts: u32,
    input: u32,
    // The floats in a row of results if the only part is a piece of a matrix, or else zero.
    stride: u32,
    // If not NONE, the weights of a norm. It is applied to the input, which then goes to `normed`.
    norm: u32,
    epsilon: f32,
    normed: u32,
    // If not NONE, rows to which the result is added: times `scale`, or times the sigmoid of `gate`.
    sum: u32,
    gate: u32,
    scale: f32,
    // 1.0, which the compiler cannot know: it may reorder a sum, but not a fused multiply-add.
    one: f32,
}

const GROUPS_SHIFT: u32 = 24u;

fn member_step() -> u32 {
    return (arguments.counts >> GROUPS_SHIFT) + 1u;
}

fn of_part(values: vec4<u32>, later: vec3<bool>) -> u32 {
    return select(select(values.x, values.y, later.x), select(values.z, values.w, later.z), later.y);
}

fn find_task(group: vec3<u32>, tile: u32) -> Task {
    let codes = unpack4xU8(arguments.codes);
    let shifts = codes & vec4(CODE_ROWS_MASK);
    let groups = (arguments.rows + (vec4(1u) << shifts) - 1u) >> shifts;
    let starts = vec4(0u, groups.x, groups.x + groups.y, groups.x + groups.y + groups.z);
    let later = vec3(group.y) >= starts.yzw;
    let shift = of_part(shifts, later);
    let first_row = (group.y - of_part(starts, later)) << shift;
    let rows = of_part(arguments.rows, later);
    return Task(
        vec4(
            of_part(arguments.quants, later),
            of_part(arguments.scales, later),
            of_part(arguments.biases, later),
            of_part(codes, later),
        ),
        group.z * rows + first_row,
        min(1u << shift, rows - first_row),
        group.x * tile * member_step() + group.z,
        min(tile, (arguments.counts & ((1u << GROUPS_SHIFT) - 1u)) - group.x * tile),
        // It makes up for the rows before the group, which a member's place already counts.
        of_part(arguments.outputs, later) - group.z * rows,
        max(arguments.stride, rows),
        NONE,
    );
}

fn member_of(task: Task, index: u32) -> u32 {
    return task.first + index * member_step();
}

fn input_at(member: u32) -> u32 {
    return arguments.input + member * arguments.runs * 32u;
}

fn rounded_at(member: u32) -> u32 {
    return member * arguments.runs * 3u;
}

fn kept_at(member: u32) -> u32 {
    return select(arguments.normed + member * arguments.runs * 32u, NONE, arguments.norm == NONE);
}

// `first` has the thread's floats of the first stretch.
fn input_factor(member: u32, first: mat2x4<f32>, thread: u32) -> f32 {
    if arguments.norm == NONE {
        return 1.0;
    }
    let squares = chain4(first[1], first[1], chain4(first[0], first[0], 0.0));
    return factor_after(8u * THREADS, squares, input_at(member), arguments.runs * 32u, arguments.epsilon, thread);
}

// Without a branch, so that the loads of the weights can follow at once.
fn fetch4(member: u32, columns: vec4<u32>) -> mat2x4<f32> {
    let weights = select(arguments.norm + columns, vec4(0u), arguments.norm == NONE);
    return mat2x4(gather_arena(input_at(member) + columns), gather_vectors(weights));
}

fn finish4(x: vec4<f32>, weights: vec4<f32>, factor: f32) -> vec4<f32> {
    return select(x * factor * weights, x, arguments.norm == NONE);
}

// The sum's float and its gate. Without a branch, so that several can be under way together.
fn fetch_addend(task: Task, member: u32, row: u32) -> vec2<f32> {
    let at = vec2(arguments.sum + member * task.stride + row, arguments.gate + member);
    let safe = select(at, vec2(arguments.input), vec2(arguments.sum, arguments.gate) == vec2(NONE));
    return vec2(arena[safe.x], arena[safe.y]);
}

fn store_with(task: Task, member: u32, row: u32, total: f32, addend: vec2<f32>) {
    let result = total * tensor_scale(task);
    let at = member * task.stride + row;
    arena[task.output + at] = result;
    if arguments.sum != NONE {
        let factor = select(sigmoid(addend.y), arguments.scale, arguments.gate == NONE);
        arena[arguments.sum + at] = fma(factor, result, addend.x);
    }
}
