// Keeps one thread busy for a while, and changes nothing.

struct Arguments {
    turns: u32,
}

@compute @workgroup_size(1)
fn pulse() {
    var bits = 1u;
    for (var turn = 0u; turn < arguments.turns; turn++) {
        bits ^= bits << 13u;
        bits ^= bits >> 17u;
        bits ^= bits << 5u;
    }
    // These steps never give zero, but no compiler knows that.
    if bits == 0u {
        control[0] = 0u;
    }
}
