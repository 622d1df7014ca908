// Sums over a workgroup of up to 256 threads, in a fixed order.

var<workgroup> addends: array<f32, select(THREADS, 1u, SUBGROUP_THREADS >= 32u)>;
var<workgroup> subtotals: array<f32, 8>;

fn sum_subtotals(count: u32) -> f32 {
    var total = 0.0;
    for (var index = 0u; index < count; index++) {
        total += subtotals[index];
    }
    return total;
}

fn workgroup_sum(thread: u32, addend: f32) -> f32 {
    if SUBGROUP_THREADS >= 32u {
        let subtotal = sum_two(sum_two(sum_slices(addend, thread), thread, 1u), thread, 16u);
        workgroupBarrier();
        if thread % 32u == 0u {
            subtotals[thread / 32u] = subtotal;
        }
        workgroupBarrier();
        return sum_subtotals(THREADS / 32u);
    }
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
    return sum_subtotals(8u);
}

// What a norm multiplies the `width` floats at `row` by, before its weights.
fn norm_factor(row: u32, width: u32, epsilon: f32, thread: u32) -> f32 {
    return factor_after(0u, 0.0, row, width, epsilon, thread);
}

// The same for a thread that has the squares of its floats among the first so many.
fn factor_after(summed: u32, so_far: f32, row: u32, width: u32, epsilon: f32, thread: u32) -> f32 {
    var squares = so_far;
    for (var first = summed + thread; first < width; first += 4u * THREADS) {
        let columns = first + THREADS * vec4(0u, 1u, 2u, 3u);
        let loaded = gather_arena(row + min(columns, vec4(width - 1u)));
        let x = select(vec4(0.0), loaded, columns < vec4(width));
        squares = fma(x.w, x.w, fma(x.z, x.z, fma(x.y, x.y, fma(x.x, x.x, squares))));
    }
    return inverseSqrt(workgroup_sum(thread, squares) / f32(width) + epsilon);
}
