// The highest of a token's scores, by a radix selection. The kernel has `out` and `picks` among its
// arguments, and its `picked_number` says what a score is called in the result.

var<workgroup> counts: array<atomic<u32>, THREADS>;
var<workgroup> found: vec2<u32>;
var<workgroup> tallies: array<vec2<u32>, THREADS>;

fn rank_key(at: u32) -> u32 {
    return bitcast<u32>(key_of(arena[at])) ^ 0x80000000u;
}

// The lowest key that is picked, and how many groups with that key are. It is found a byte at a
// time from the top, with a thread for each of the byte's values.
fn find_threshold(scores: u32, groups: u32, thread: u32) -> vec2<u32> {
    var threshold = vec2(0u, arguments.picks);
    for (var byte = 0u; byte < 4u; byte++) {
        let shift = 24u - 8u * byte;
        atomicStore(&counts[thread], 0u);
        workgroupBarrier();
        for (var index = thread; index < groups; index += THREADS) {
            let rest = (rank_key(scores + index) ^ threshold.x) >> shift;
            if rest < 256u {
                atomicAdd(&counts[rest], 1u);
            }
        }
        workgroupBarrier();
        var above = 0u;
        for (var value = thread + 1u; value < 256u; value++) {
            above += atomicLoad(&counts[value]);
        }
        if above < threshold.y && threshold.y <= above + atomicLoad(&counts[thread]) {
            found = vec2(threshold.x | (thread << shift), threshold.y - above);
        }
        workgroupBarrier();
        threshold = found;
    }
    return threshold;
}

// By a whole workgroup. Each thread writes the picks among one stretch of the groups.
fn pick_highest(token: u32, scores: u32, groups: u32, thread: u32) {
    let out = arguments.out + token * arguments.picks;
    if groups <= arguments.picks {
        for (var index = thread; index < arguments.picks; index += THREADS) {
            arena[out + index] = -1.0;
            if index < groups {
                arena[out + index] = f32(picked_number(token, index));
            }
        }
        return;
    }
    let threshold = find_threshold(scores, groups, thread);
    let stretch = (groups + THREADS - 1u) / THREADS;
    let end = min(groups, (thread + 1u) * stretch);
    // Of the groups above the threshold, and of those at it.
    var tally = vec2(0u);
    for (var index = thread * stretch; index < end; index++) {
        let key = rank_key(scores + index);
        tally += vec2(u32(key > threshold.x), u32(key == threshold.x));
    }
    tallies[thread] = tally;
    workgroupBarrier();
    var before = vec2(0u);
    for (var other = 0u; other < thread; other++) {
        before += tallies[other];
    }
    for (var index = thread * stretch; index < end; index++) {
        let key = rank_key(scores + index);
        if key > threshold.x || (key == threshold.x && before.y < threshold.y) {
            arena[out + before.x + min(before.y, threshold.y)] = f32(picked_number(token, index));
        }
        before += vec2(u32(key > threshold.x), u32(key == threshold.x));
    }
}
