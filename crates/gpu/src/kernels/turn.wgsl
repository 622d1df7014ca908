// The rotation of a latent's last floats, in adjacent pairs.

// Turns a pair that starts so many floats before the end of its row: forward, or with a `direction`
// of -1, back.
fn turned(pair: vec2<f32>, token: u32, before_end: u32, direction: f32) -> vec2<f32> {
    let count = arguments.angle_count;
    if before_end > 2u * count {
        return pair;
    }
    let angle = arguments.angles + (2u * token + 1u) * count - before_end / 2u;
    let sine = direction * arena[angle + count];
    return fma(pair, vec2(arena[angle]), vec2(-pair.y, pair.x) * sine);
}
