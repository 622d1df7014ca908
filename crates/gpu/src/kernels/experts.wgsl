// The two ends of a mixture. The products between them are in `routed.wgsl`.
// Pick `token * per_token + rank` is a token's choice of that rank.

struct Arguments {
    // The logits, or the residual; and the floats in one of their rows.
    rows: u32,
    width: u32,
    per_token: u32,
    // Each pick's weight.
    weights: u32,
    // `route`: where each pick's expert goes.
    experts: u32,
    normalize: u32,
    // If not NONE, a factor for each expert's weight.
    scales: u32,
    // If not NONE, a job for each of the layer's experts, from which each pick's job is made.
    table: u32,
    jobs: u32,
    // A shared expert's gate and up, which further workgroups of `route` join.
    gate: u32,
    up: u32,
    gate_width: u32,
    // `combine`: each pick's output.
    outputs: u32,
    scale: f32,
}
var<immediate> arguments: Arguments;

var<workgroup> keys: array<i32, 1024>;
var<workgroup> order: array<u32, 32>;

fn share(expert: u32) -> f32 {
    return exp(max(float_of(keys[expert]) - float_of(keys[order[0]]), -200.0));
}

// A workgroup for each token. An expert's rank is the number of experts that beat it.
@compute @workgroup_size(THREADS)
fn route(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if group.x > 0u {
        let column = (group.x - 1u) * THREADS + thread;
        let at = group.y * arguments.gate_width + column;
        if column < arguments.gate_width {
            apply_swiglu(arguments.gate + at, arguments.up + at);
        }
        return;
    }
    let experts = arguments.width;
    // The keys after the last, up to a multiple of sixteen, beat none.
    for (var expert = thread; expert < ((experts + 15u) & ~15u); expert += THREADS) {
        let logit = arena[arguments.rows + group.y * experts + min(expert, experts - 1u)];
        keys[expert] = select(LOWEST_KEY, key_of(logit), expert < experts);
    }
    workgroupBarrier();
    for (var expert = thread; expert < experts; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var first = 0u; first < experts; first += 16u) {
            for (var step = 0u; step < 16u; step++) {
                rank += u32(keys[first + step] > key - i32(first + step < expert));
            }
        }
        if rank < arguments.per_token {
            order[rank] = expert;
        }
    }
    workgroupBarrier();

    let first_pick = group.y * arguments.per_token;
    if arguments.table != NONE {
        for (var index = thread; index < arguments.per_token * JOB_WORDS; index += THREADS) {
            let rank = index / JOB_WORDS;
            let word = index % JOB_WORDS;
            var value = control[arguments.table + order[rank] * JOB_WORDS + word];
            value = select(select(value, first_pick + rank, word == JOB_FIRST), 1u, word == JOB_COUNT);
            control[arguments.jobs + first_pick * JOB_WORDS + index] = value;
        }
    }
    var shares = 0.0;
    if arguments.normalize == 0u {
        for (var expert = thread; expert < experts; expert += THREADS) {
            shares += share(expert);
        }
    } else if thread < arguments.per_token {
        shares = share(order[thread]);
    }
    let total = workgroup_sum(thread, shares);
    if thread >= arguments.per_token {
        return;
    }
    let expert = order[thread];
    var weight = share(expert) / total;
    if arguments.scales != NONE {
        weight *= vectors[arguments.scales + expert];
    }
    control[arguments.experts + first_pick + thread] = expert;
    control[arguments.weights + first_pick + thread] = bitcast<u32>(weight);
}

// Summed in router order, so the result does not depend on which read finished first.
@compute @workgroup_size(THREADS)
fn combine(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arguments.width {
        return;
    }
    var sum = 0.0;
    for (var first = 0u; first < arguments.per_token; first += 4u) {
        let ranks = first + vec4(0u, 1u, 2u, 3u);
        let picks = id.y * arguments.per_token + min(ranks, vec4(arguments.per_token - 1u));
        let at = arguments.weights + picks;
        let weights = bitcast<vec4<f32>>(vec4(control[at.x], control[at.y], control[at.z], control[at.w]));
        let outputs = gather_arena(arguments.outputs + picks * arguments.width + id.x);
        sum = chain4(select(vec4(0.0), weights, ranks < vec4(arguments.per_token)), outputs, sum);
    }
    let at = arguments.rows + id.y * arguments.width + id.x;
    arena[at] = fma(arguments.scale, sum, arena[at]);
}
