// In place of `common.wgsl`, for f32 weights in scratch memory. This is the arena once more.
@group(1) @binding(0) var<storage, read_write> quads: array<vec4<u32>>;

fn load_quad(at: u32, aligned: bool) -> vec4<u32> {
    return quads[at / 16u];
}

fn tensor_scale(task: Task) -> f32 {
    return 1.0;
}
