// Operations on rows of floats. Bound by the launch in decode, and by memory in prefill.

struct Arguments {
    // The rows that are written, and the rows that are only read.
    out: u32,
    other: u32,
    width: u32,
    // A norm's weights, or one gate for each row.
    extra: u32,
    // A scale, or a norm's epsilon.
    factor: f32,
}

// A workgroup for each row.
@compute @workgroup_size(THREADS)
fn rms_norm(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.y * arguments.width;
    let factor = norm_factor(arguments.other + row, arguments.width, arguments.factor, thread);
    for (var column = thread; column < arguments.width; column += THREADS) {
        let x = arena[arguments.other + row + column];
        arena[arguments.out + row + column] = x * factor * vectors[arguments.extra + column];
    }
}

// The others have a thread for each float.
@compute @workgroup_size(THREADS)
fn add(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < arguments.width {
        var factor = arguments.factor;
        if arguments.extra != NONE {
            factor = sigmoid(arena[arguments.extra + id.y]);
        }
        let at = id.y * arguments.width + id.x;
        let out = arguments.out + at;
        arena[out] = fma(factor, arena[arguments.other + at], arena[out]);
    }
}

@compute @workgroup_size(THREADS)
fn swiglu(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < arguments.width {
        let at = id.y * arguments.width + id.x;
        apply_swiglu(arguments.out + at, arguments.other + at);
    }
}
