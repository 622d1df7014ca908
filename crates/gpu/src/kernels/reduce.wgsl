// Sums over a workgroup in a fixed order. Subgroup sums have no specified order, and their size
// may differ from one dispatch to the next.

var<workgroup> addends: array<f32, THREADS>;
var<workgroup> subtotals: array<f32, 8>;

fn workgroup_sum(thread: u32, addend: f32) -> f32 {
    addends[thread] = addend;
    workgroupBarrier();
    if thread < 8u {
        var subtotal = 0.0;
        for (var step = 0u; step < THREADS / 8u; step++) {
            subtotal += addends[step * 8u + thread];
        }
        subtotals[thread] = subtotal;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var index = 0u; index < 8u; index++) {
        total += subtotals[index];
    }
    return total;
}

// What a norm multiplies the `width` floats at `row` by, before its weights.
fn norm_factor(row: u32, width: u32, epsilon: f32, thread: u32) -> f32 {
    var squares = 0.0;
    for (var first = thread; first < width; first += 4u * THREADS) {
        let columns = first + THREADS * vec4(0u, 1u, 2u, 3u);
        let loaded = gather_arena(row + min(columns, vec4(width - 1u)));
        let x = select(vec4(0.0), loaded, columns < vec4(width));
        squares = fma(x.w, x.w, fma(x.z, x.z, fma(x.y, x.y, fma(x.x, x.x, squares))));
    }
    return inverseSqrt(workgroup_sum(thread, squares) / f32(width) + epsilon);
}
