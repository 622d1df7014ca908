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
