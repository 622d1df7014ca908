// Products of experts with their picks. The grid's dimensions are the jobs, a matrix's rows, and
// the gate and up if they are encoded alike.

struct Arguments {
    runs: u32,
    rows: u32,
    code: u32,
    // The first job, and the bank that is bound. Jobs of other banks are passed over.
    jobs: u32,
    bank: u32,
    // The picks sorted by expert, which jobs of several picks index.
    sorted_picks: u32,
    // Gate, up or down. The grid's third dimension adds to it.
    projection: u32,
    // Pick `p` reads row `p / picks_per_input` of the input, or of its rounded form.
    input: u32,
    input_stride: u32,
    picks_per_input: u32,
    rounded: u32,
    // Unless NONE, how the input's gate is joined with the up after it.
    gating: u32,
    slope: f32,
    limit: f32,
    // Whether the joined input replaces the gate.
    keep: u32,
    // Where the picks' rows start. The gate and up share a row.
    output: u32,
    output_stride: u32,
    // Whether the gate's and up's rows alternate through both matrices.
    interleaved: u32,
    // If not NONE, the first expert's biases for each layer of the grid.
    first_biases: u32,
    second_biases: u32,
    bias_stride: u32,
    // 1.0, which the compiler cannot know: it may reorder a sum, but not a fused multiply-add.
    one: f32,
}

const GATING_SILU: u32 = 0u;
const GATING_GELU: u32 = 1u;
const GATING_CLAMPED: u32 = 2u;
const GATING_CLAMPED_SILU: u32 = 3u;
// The slope is then the gate's cap, and the limit is up's.
const GATING_SOFTCAPPED: u32 = 4u;

fn find_task(group: vec3<u32>, tile: u32) -> Task {
    let job = arguments.jobs + group.x * JOB_WORDS;
    let projection = arguments.projection + group.z;
    let at = job + 3u * projection;
    let shift = arguments.code & CODE_ROWS_MASK;
    let first_row = group.y << shift;
    let biases = select(arguments.first_biases, arguments.second_biases, group.z == 1u);
    return Task(
        vec4(control[at], control[at + 1u], control[at + 2u], arguments.code),
        first_row,
        min(1u << shift, arguments.rows - first_row),
        control[job + JOB_FIRST],
        select(0u, control[job + JOB_COUNT], control[job + JOB_BANK] == arguments.bank),
        projection % 2u * arguments.rows,
        arguments.output_stride,
        select(biases + control[job + JOB_EXPERT] * arguments.bias_stride, NONE, biases == NONE),
    );
}

fn member_of(task: Task, index: u32) -> u32 {
    return control[arguments.sorted_picks + task.first + index];
}

fn input_at(member: u32) -> u32 {
    return arguments.input + member / arguments.picks_per_input * arguments.input_stride;
}

fn rounded_at(member: u32) -> u32 {
    return arguments.rounded + member / arguments.picks_per_input * arguments.runs * 3u;
}

fn kept_at(member: u32) -> u32 {
    return select(NONE, input_at(member), arguments.keep != 0u);
}

fn input_factor(member: u32, first: mat2x4<f32>, thread: u32) -> f32 {
    return 1.0;
}

// Without a branch, so that the loads of the weights can follow at once.
fn fetch4(member: u32, columns: vec4<u32>) -> mat2x4<f32> {
    let at = input_at(member) + columns;
    let up = select(arguments.runs * 32u, 0u, arguments.gating == NONE);
    return mat2x4(gather_arena(at), gather_arena(at + up));
}

fn joined_gate(gate: f32, up: f32) -> f32 {
    if arguments.gating == GATING_SILU {
        return silu(gate) * up;
    }
    if arguments.gating == GATING_GELU {
        return gelu(gate) * up;
    }
    if arguments.gating == GATING_SOFTCAPPED {
        return capped(gate, arguments.slope) * sigmoid(gate) * capped(up, arguments.limit);
    }
    let limited = min(gate, arguments.limit);
    let factor = clamp(up, -arguments.limit, arguments.limit) + f32(arguments.gating == GATING_CLAMPED);
    return limited * sigmoid(arguments.slope * limited) * factor;
}

fn finish4(x: vec4<f32>, up: vec4<f32>, factor: f32) -> vec4<f32> {
    if arguments.gating == NONE {
        return x;
    }
    return vec4(joined_gate(x.x, up.x), joined_gate(x.y, up.y), joined_gate(x.z, up.z), joined_gate(x.w, up.w));
}

// The bias.
fn fetch_addend(task: Task, member: u32, row: u32) -> vec2<f32> {
    return vec2(vectors[select(task.biases + row, 0u, task.biases == NONE)]);
}

fn store_with(task: Task, member: u32, row: u32, total: f32, addend: vec2<f32>) {
    let result = total * tensor_scale(task);
    var column = task.output + row;
    if arguments.interleaved != 0u {
        column = column / 2u + column % 2u * arguments.rows;
    }
    var sum = result;
    if task.biases != NONE {
        sum = fma(addend.x, arguments.one, result);
    }
    arena[arguments.output + member * task.stride + column] = sum;
}
