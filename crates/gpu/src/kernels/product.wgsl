// What the two matrix products share, and the order of arithmetic that both keep.
//
// A row is cut into runs of 32 weights. A run's sum is one chain of 32 fused multiply-adds that
// starts from zero, and an output is the sum of its runs from left to right. Which thread computes
// which run changes nothing, so `matvec` and `matmul` round alike at any launch geometry.

struct Arguments {
    // A dense matrix's planes, in bytes.
    quants: u32,
    scales: u32,
    biases: u32,
    rows: u32,
    // Runs in a row.
    runs: u32,
    // Member `m` reads row `m / members_per_input` of the input, and writes row `m` of the output.
    input: u32,
    input_stride: u32,
    members_per_input: u32,
    output: u32,
    output_stride: u32,
    // If not zero, the input is `silu(x[i]) * x[i + up]`.
    up: u32,
    // The members of a dense product, which are tokens.
    tokens: u32,
    // For experts, whose members are picks: the first job, or NONE.
    jobs: u32,
    // The picks sorted by expert, which tiled jobs index.
    sorted_picks: u32,
    // The bank that is bound. Jobs of other banks are passed over.
    bank: u32,
    // Gate, up or down. The grid's third dimension adds to it.
    projection: u32,
    // `matvec`: the threads that share a row, and the rows that each thread visits.
    lanes: u32,
    depth: u32,
    // Affine encodings: log2 of the runs in a group, and the type of scales and biases.
    group_shift: u32,
    float_type: u32,
    // 1.0, which the compiler cannot know: it may reorder a sum, but not a fused multiply-add.
    one: f32,
}
var<immediate> arguments: Arguments;

struct Run {
    low: mat4x4<f32>,
    high: mat4x4<f32>,
}

// One workgroup's matrix, and its members.
struct Task {
    planes: vec3<u32>,
    first: u32,
    count: u32,
}

fn find_task(group: vec3<u32>, tile: u32) -> Task {
    if arguments.jobs == NONE {
        let planes = vec3(arguments.quants, arguments.scales, arguments.biases);
        return Task(planes, group.y * tile, min(tile, arguments.tokens - group.y * tile));
    }
    let job = arguments.jobs + group.y * JOB_WORDS;
    let at = job + 3u * (arguments.projection + group.z);
    let planes = vec3(control[at], control[at + 1u], control[at + 2u]);
    let count = select(0u, control[job + JOB_COUNT], control[job + JOB_BANK] == arguments.bank);
    return Task(planes, control[job + JOB_FIRST], count);
}

fn input_row(member: u32) -> u32 {
    return arguments.input + member / arguments.members_per_input * arguments.input_stride;
}

fn output_row(member: u32, group: vec3<u32>) -> u32 {
    return arguments.output + member * arguments.output_stride + group.z * arguments.rows;
}

fn input4(at: u32) -> vec4<f32> {
    let x = arena4(at);
    if arguments.up == 0u {
        return x;
    }
    let up = arena4(at + arguments.up);
    return x * up / (1.0 + exp(min(-x, vec4(80.0))));
}

// For the block decoders: `scale * q + bias` for each of sixteen unsigned bytes.
fn scaled(quants: vec4<u32>, scale: f32, bias: f32) -> mat4x4<f32> {
    return mat4x4(
        scaled4(unpack4xU8(quants.x), scale, bias),
        scaled4(unpack4xU8(quants.y), scale, bias),
        scaled4(unpack4xU8(quants.z), scale, bias),
        scaled4(unpack4xU8(quants.w), scale, bias),
    );
}

fn scaled4(quants: vec4<u32>, scale: f32, bias: f32) -> vec4<f32> {
    return fma(vec4(scale), vec4<f32>(quants), vec4(bias));
}

// The bits of `mask`, taken from `shift` bits up in each of sixteen bytes.
fn byte_bits(bytes: vec4<u32>, shift: u32, mask: u32) -> vec4<u32> {
    return (bytes >> vec4(shift)) & vec4(mask * 0x01010101u);
}
