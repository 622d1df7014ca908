// Takes a small upload from the host's buffer to its place, without a copy between two kernels.

struct Arguments {
    first: u32,
    words: u32,
    // In the control buffer, or else in the arena.
    destination: u32,
    is_control: u32,
}

@group(1) @binding(0) var<storage, read> uploaded: array<u32>;

@compute @workgroup_size(THREADS)
fn deliver(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arguments.words {
        return;
    }
    let word = uploaded[arguments.first + id.x];
    if arguments.is_control != 0u {
        control[arguments.destination + id.x] = word;
    } else {
        arena[arguments.destination + id.x] = bitcast<f32>(word);
    }
}
