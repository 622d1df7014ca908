// Norms and rotates latents, and stores them as f16. A workgroup has one token that ends a group.

struct Arguments {
    // Those of the first such token, and the tokens from it to the next.
    rows: u32,
    angles: u32,
    group_positions: u32,
    width: u32,
    angle_count: u32,
    // Weights for the first `normed_width` floats, or NONE.
    norm: u32,
    normed_width: u32,
    epsilon: f32,
    // The first token's row, the rows that the state holds before it starts again, and the words of one.
    first_row: u32,
    ring: u32,
    row_words: u32,
}

@group(1) @binding(0) var<storage, read_write> state: array<u32>;

const THREADS = 64u;

@compute @workgroup_size(THREADS)
fn remember(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = group.x * arguments.group_positions;
    let row = arguments.rows + token * arguments.width;
    let factor = norm_factor(row, max(arguments.normed_width, 1u), arguments.epsilon, thread);
    let stored = (arguments.first_row + group.x) % arguments.ring * arguments.row_words;
    for (var column = 2u * thread; column < arguments.width; column += 2u * THREADS) {
        var pair = vec2(arena[row + column], arena[row + column + 1u]);
        if column < arguments.normed_width {
            pair = pair * factor * vec2(vectors[arguments.norm + column], vectors[arguments.norm + column + 1u]);
        }
        state[stored + column / 2u] = pack(turned(pair, token, arguments.width - column, 1.0));
    }
}
