// The two ends of a mixture. The products between them are `matvec` and `matmul`.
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
    // If not NONE, a job for each of the layer's experts, from which each pick's job is made.
    table: u32,
    jobs: u32,
    // `combine`: each pick's output.
    outputs: u32,
    scale: f32,
}
var<immediate> arguments: Arguments;

const THREADS = 256u;
var<workgroup> keys: array<i32, 1024>;
var<workgroup> order: array<u32, 32>;

// An integer in the order of the logits, made from their bits because a shader may assume that no
// float is NaN. Both zeros are zero; NaN and minus infinity are the lowest finite float.
fn key_of(logit: f32) -> i32 {
    let bits = bitcast<i32>(logit);
    let magnitude = bits & 0x7fffffff;
    let finite = min(magnitude, 0x7f7fffff);
    return select(finite, -finite, bits < 0 || magnitude > 0x7f800000);
}

fn logit_of(key: i32) -> f32 {
    let magnitude = bitcast<f32>(abs(key));
    return select(magnitude, -magnitude, key < 0);
}

fn share(expert: u32) -> f32 {
    return exp(max(logit_of(keys[expert]) - logit_of(keys[order[0]]), -200.0));
}

// A workgroup for each token. An expert's rank is the number of experts that beat it.
@compute @workgroup_size(THREADS)
fn route(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let experts = arguments.width;
    for (var expert = thread; expert < experts; expert += THREADS) {
        keys[expert] = key_of(arena[arguments.rows + group.y * experts + expert]);
    }
    workgroupBarrier();
    for (var expert = thread; expert < experts; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var rival = 0u; rival < experts; rival++) {
            rank += u32(keys[rival] > key - i32(rival < expert));
        }
        if rank < arguments.per_token {
            order[rank] = expert;
        }
    }
    workgroupBarrier();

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
    let pick = group.y * arguments.per_token + thread;
    let expert = order[thread];
    control[arguments.experts + pick] = expert;
    control[arguments.weights + pick] = bitcast<u32>(share(expert) / total);
    if arguments.table != NONE {
        let job = arguments.jobs + pick * JOB_WORDS;
        for (var word = 0u; word <= JOB_BANK; word++) {
            control[job + word] = control[arguments.table + expert * JOB_WORDS + word];
        }
        control[job + JOB_FIRST] = pick;
        control[job + JOB_COUNT] = 1u;
    }
}

// Summed in router order, so the result does not depend on which read finished first.
@compute @workgroup_size(THREADS)
fn combine(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arguments.width {
        return;
    }
    var sum = 0.0;
    for (var rank = 0u; rank < arguments.per_token; rank++) {
        let pick = id.y * arguments.per_token + rank;
        let weight = bitcast<f32>(control[arguments.weights + pick]);
        sum = fma(weight, arena[arguments.outputs + pick * arguments.width + id.x], sum);
    }
    let at = arguments.rows + id.y * arguments.width + id.x;
    arena[at] = fma(arguments.scale, sum, arena[at]);
}
