// Copies within one buffer, which wgpu's own copies cannot. Addresses count sixteen bytes.

struct Arguments {
    source: u32,
    destination: u32,
    quads: u32,
    threads: u32,
}
var<immediate> arguments: Arguments;

@group(1) @binding(0) var<storage, read_write> state: array<vec4<u32>>;

@compute @workgroup_size(THREADS)
fn copy_state(@builtin(global_invocation_id) id: vec3<u32>) {
    for (var quad = id.x; quad < arguments.quads; quad += arguments.threads) {
        state[arguments.destination + quad] = state[arguments.source + quad];
    }
}
