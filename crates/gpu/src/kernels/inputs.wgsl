// Makes a product's input ready, a stretch of up to MOST_LANES runs at a time: norms or gates it,
// and rounds it. `matvec` does that for itself, and `ready` does it for the tiled products.

struct Stretch {
    member: u32,
    first_run: u32,
    runs: u32,
    // The norm's.
    factor: f32,
    // If not NONE, the row of the arena that also gets the floats.
    kept: u32,
}

// A float after each run keeps the threads that read a run each on different memory banks.
var<workgroup> staged: array<f32, MOST_LANES * 33u>;

fn columns_of(thread: u32, half: u32) -> vec4<u32> {
    return thread + THREADS * (4u * half + vec4(0u, 1u, 2u, 3u));
}

// Past the end of the stretch a thread loads the last float again.
fn fetch(stretch: Stretch, thread: u32) -> mat4x4<f32> {
    let first = stretch.first_run * 32u;
    let last = vec4(stretch.runs * 32u - 1u);
    let low = fetch4(stretch.member, first + min(columns_of(thread, 0u), last));
    let high = fetch4(stretch.member, first + min(columns_of(thread, 1u), last));
    return mat4x4(low[0], low[1], high[0], high[1]);
}

fn stage4(columns: vec4<u32>, x: vec4<f32>) {
    let places = columns + columns / 32u;
    staged[places.x] = x.x;
    staged[places.y] = x.y;
    staged[places.z] = x.z;
    staged[places.w] = x.w;
}

fn stage(stretch: Stretch, thread: u32, fetched: mat4x4<f32>) {
    stage4(columns_of(thread, 0u), finish4(fetched[0], fetched[1], stretch.factor));
    if stretch.runs > MOST_LANES / 2u {
        stage4(columns_of(thread, 1u), finish4(fetched[2], fetched[3], stretch.factor));
    }
    workgroupBarrier();
    if stretch.kept != NONE {
        for (var column = thread; column < stretch.runs * 32u; column += THREADS) {
            arena[stretch.kept + stretch.first_run * 32u + column] = staged[column + column / 32u];
        }
    }
}

fn staged4(at: u32) -> vec4<f32> {
    return vec4(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
}

fn staged16(at: u32) -> mat4x4<f32> {
    return mat4x4(staged4(at), staged4(at + 4u), staged4(at + 8u), staged4(at + 12u));
}

fn staged_run(run: u32) -> Run {
    return Run(staged16(run * 33u), staged16(run * 33u + 16u));
}

fn peaks(x: mat4x4<f32>) -> vec4<f32> {
    return max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3])));
}

// Adding 1.5 * 2^23 leaves the nearest whole number in a float's low bits.
fn round4(x: vec4<f32>, factor: f32) -> u32 {
    return pack4xU8(bitcast<vec4<u32>>(fma(x, vec4(factor), vec4(12582912.0))) & vec4(255u));
}

fn round16(x: mat4x4<f32>, factor: f32) -> vec4<u32> {
    return vec4(round4(x[0], factor), round4(x[1], factor), round4(x[2], factor), round4(x[3], factor));
}

fn round_run(x: Run) -> Rounded {
    let four = max(peaks(x.low), peaks(x.high));
    let peak = max(max(max(four.x, four.y), max(four.z, four.w)), 1e-30);
    let low = round16(x.low, 127.0 / peak);
    let high = round16(x.high, 127.0 / peak);
    let ones = vec4(0x01010101u);
    let sums = vec2<f32>(vec2(add_products(low, ones, 0), add_products(high, ones, 0)));
    return Rounded(low, high, vec4(peak * (1.0 / 127.0), sums.x + sums.y, sums));
}

// A workgroup for each member of each tile.
@compute @workgroup_size(THREADS)
fn ready(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(vec3(group.x, 0u, 0u), TILE);
    if group.y >= task.count {
        return;
    }
    let member = member_of(task, group.y);
    let factor = input_factor(member, thread);
    for (var first_run = 0u; first_run < arguments.runs; first_run += MOST_LANES) {
        let runs = min(MOST_LANES, arguments.runs - first_run);
        let stretch = Stretch(member, first_run, runs, factor, kept_at(member));
        stage(stretch, thread, fetch(stretch, thread));
        if INTEGERS && thread < runs {
            let x = round_run(staged_run(thread));
            let at = rounded_at(member) + (first_run + thread) * 3u;
            rounded[at] = x.low;
            rounded[at + 1u] = x.high;
            rounded[at + 2u] = bitcast<vec4<u32>>(x.factors);
        }
        workgroupBarrier();
    }
}
