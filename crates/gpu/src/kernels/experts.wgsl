// The two ends of a mixture. The products between them are in `routed.wgsl`.
// Pick `token * per_token + rank` is a token's choice of that rank.

struct Arguments {
    // The logits, or the residual; and the floats in one of their rows.
    rows: u32,
    width: u32,
    per_token: u32,
    // Each pick's weight.
    weights: u32,
    // `route`: where each pick's expert goes in the mail.
    experts: u32,
    // `spillway_ops::Router`. A vector may be NONE, and `groups` zero.
    ranks_logits: u32,
    score: u32,
    selection_bias: u32,
    groups: u32,
    kept_groups: u32,
    summed: u32,
    normalize: u32,
    router_scale: f32,
    expert_scales: u32,
    // If not NONE, a job for each of the layer's experts, from which each pick's job is made.
    table: u32,
    jobs: u32,
    // A shared expert's gate and up, which further workgroups of `route` join.
    gate: u32,
    up: u32,
    gate_width: u32,
    // `sort_picks`: how many there are, and where they go.
    picks: u32,
    sorted_picks: u32,
    // `combine`: each pick's output.
    outputs: u32,
    scale: f32,
}

@group(1) @binding(0) var<storage, read_write> mail: array<u32>;

var<workgroup> keys: array<i32, MOST_EXPERTS>;
var<workgroup> group_keys: array<i32, MOST_GROUPS>;
var<workgroup> order: array<u32, MOST_PICKS>;

fn odds(logit: f32, top: f32) -> f32 {
    return exp(max(logit - top, -200.0));
}

fn share(expert: u32) -> f32 {
    return odds(float_of(keys[expert]), float_of(keys[order[0]]));
}

// The highest of the logits in `keys`, and the sum of their odds.
fn softmax_terms(thread: u32) -> vec2<f32> {
    var top = LOWEST_KEY;
    for (var expert = 0u; expert < arguments.width; expert++) {
        top = max(top, keys[expert]);
    }
    var sum = 0.0;
    for (var expert = thread; expert < arguments.width; expert += THREADS) {
        sum += odds(float_of(keys[expert]), float_of(top));
    }
    return vec2(float_of(top), workgroup_sum(thread, sum));
}

fn score_of(token: u32, expert: u32, softmax: vec2<f32>) -> f32 {
    let logit = float_of(key_of(arena[arguments.rows + token * arguments.width + expert]));
    switch arguments.score {
        case SCORE_SOFTMAX: { return odds(logit, softmax.x) / softmax.y; }
        case SCORE_SIGMOID: { return sigmoid(logit); }
        case SCORE_SQRT_SOFTPLUS, default: { return sqrt(softplus(logit)); }
    }
}

// Puts the experts' priorities in `keys`.
fn prioritize(token: u32, thread: u32, softmax: vec2<f32>) {
    for (var expert = thread; expert < arguments.width; expert += THREADS) {
        var priority = score_of(token, expert, softmax);
        if arguments.selection_bias != NONE {
            priority += vectors[arguments.selection_bias + expert];
        }
        keys[expert] = key_of(priority);
    }
    workgroupBarrier();
    if arguments.groups == 0u {
        return;
    }
    let size = arguments.width / arguments.groups;
    if thread < arguments.groups {
        var best = vec2(LOWEST_KEY);
        for (var expert = thread * size; expert < (thread + 1u) * size; expert++) {
            best = vec2(max(best.x, keys[expert]), max(best.y, min(best.x, keys[expert])));
        }
        group_keys[thread] = key_of(float_of(best.x) + select(0.0, float_of(best.y), arguments.summed == 2u));
    }
    workgroupBarrier();
    for (var expert = thread; expert < arguments.width; expert += THREADS) {
        let group = expert / size;
        var rank = 0u;
        for (var other = 0u; other < arguments.groups; other++) {
            rank += u32(group_keys[other] > group_keys[group] - i32(other < group));
        }
        if rank >= arguments.kept_groups {
            keys[expert] = LOWEST_KEY;
        }
    }
    workgroupBarrier();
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
    var softmax = vec2(0.0);
    if arguments.ranks_logits == 0u {
        if arguments.score == SCORE_SOFTMAX {
            softmax = softmax_terms(thread);
        }
        prioritize(group.y, thread, softmax);
    }
    for (var expert = thread; expert < experts; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        // A lower expert wins a tie. Those among its own sixteen are counted apart.
        let own = expert & ~15u;
        for (var first = 0u; first < experts; first += 16u) {
            let bound = key - i32(first < own);
            for (var step = 0u; step < 16u; step++) {
                rank += u32(keys[first + step] > bound);
            }
        }
        for (var step = 0u; step < 16u; step++) {
            rank += u32(keys[own + step] == key) & u32(own + step < expert);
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
    let expert = order[min(thread, arguments.per_token - 1u)];
    var weight = share(expert);
    if arguments.ranks_logits == 0u {
        weight = score_of(group.y, expert, softmax);
    }
    var addend = select(0.0, weight, thread < arguments.per_token);
    if arguments.ranks_logits != 0u && arguments.normalize == 0u {
        addend = 0.0;
        for (var other = thread; other < experts; other += THREADS) {
            addend += share(other);
        }
    }
    // The epsilon is lost in a sum of odds, which is at least one.
    let total = workgroup_sum(thread, addend) + ROUTER_EPSILON;
    if thread >= arguments.per_token {
        return;
    }
    weight = weight / select(1.0, total, arguments.ranks_logits != 0u || arguments.normalize != 0u) * arguments.router_scale;
    if arguments.expert_scales != NONE {
        weight *= vectors[arguments.expert_scales + expert];
    }
    mail[arguments.experts + first_pick + thread] = expert;
    control[arguments.weights + first_pick + thread] = bitcast<u32>(weight);
}

// A thread for each pick of a few tokens. The job of an expert's first pick takes them all, and the
// others are left empty.
@compute @workgroup_size(THREADS)
fn sort_picks(@builtin(local_invocation_index) pick: u32) {
    let job = arguments.jobs + min(pick, arguments.picks - 1u) * JOB_WORDS;
    let expert = i32(control[job + JOB_EXPERT]);
    keys[pick] = expert;
    workgroupBarrier();
    if pick >= arguments.picks {
        return;
    }
    var first = 0u;
    var count = 0u;
    var earlier = 0u;
    for (var other = 0u; other < arguments.picks; other++) {
        first += u32(keys[other] < expert);
        count += u32(keys[other] == expert);
        earlier += u32(keys[other] == expert) & u32(other < pick);
    }
    control[arguments.sorted_picks + first + earlier] = pick;
    control[job + JOB_FIRST] = first;
    control[job + JOB_COUNT] = select(0u, count, earlier == 0u);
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
