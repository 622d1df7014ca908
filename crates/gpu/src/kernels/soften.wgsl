// The softmax within a span of attention.

// Sixteen threads turn one head's scores into weights, eight each, and leave the top score and their
// sum. A score that is not seen is LOWEST.
fn leave_weights(scores: mat2x4<f32>, is_low_seen: vec4<bool>, is_high_seen: vec4<bool>, token: u32, partials: u32, thread: u32) {
    let head = thread / 16u;
    let four = max(scores[0], scores[1]);
    var top = max(max(four.x, four.y), max(four.z, four.w));
    top = max(top, swapped(top, thread, 1u));
    top = max(top, swapped(top, thread, 2u));
    top = max(top, swapped(top, thread, 4u));
    top = max(top, swapped(top, thread, 8u));
    let low = select(vec4(0.0), exp(scores[0] - top), is_low_seen);
    let high = select(vec4(0.0), exp(scores[1] - top), is_high_seen);
    if head < TEAM {
        set_weights(token, 0u, low, thread);
        set_weights(token, 1u, high, thread);
    }
    let total = sum_two(sum_slices(dot(low + high, vec4(1.0)), thread), thread, 1u);
    if head < TEAM && thread % 16u == 0u {
        arena[partials + head * PARTIAL_FLOATS + WIDTH] = top;
        arena[partials + head * PARTIAL_FLOATS + WIDTH + 1u] = total;
    }
}
