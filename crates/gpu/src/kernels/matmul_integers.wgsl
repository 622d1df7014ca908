// The tiled product of quantized weights and rounded inputs. Bound by the integer dot products.
// It goes two runs at a time: two neighbouring threads decode them for one row.

// [run][low, high, factors][row]. The gap keeps the two runs on different memory banks.
const RUN_QUADS = 3u * ROWS + 4u;
var<workgroup> decoded: array<vec4<u32>, 2u * RUN_QUADS>;
// [member][run][low, high, factors], with such a gap after every four members.
const FOUR_QUADS = 25u;
var<workgroup> inputs: array<vec4<u32>, TILE / 4u * FOUR_QUADS>;

fn input_of(at: u32) -> Rounded {
    return Rounded(inputs[at], inputs[at + 1u], bitcast<vec4<f32>>(inputs[at + 2u]));
}

struct FourInputs {
    a: Rounded,
    b: Rounded,
    c: Rounded,
    d: Rounded,
}

// One row's totals for four members.
fn add_row(at: u32, x: FourInputs, totals: vec4<f32>) -> vec4<f32> {
    let w = Quants(decoded[at], decoded[at + ROWS], bitcast<vec4<f32>>(decoded[at + 2u * ROWS]));
    let terms = vec4(integer_term(w, x.a), integer_term(w, x.b), integer_term(w, x.c), integer_term(w, x.d));
    return fma(terms, vec4(x.a.factors.x, x.b.factors.x, x.c.factors.x, x.d.factors.x), totals);
}

fn add_rows(at: u32, x: FourInputs, totals: mat4x4<f32>) -> mat4x4<f32> {
    return mat4x4(
        add_row(at, x, totals[0]),
        add_row(at + LANES, x, totals[1]),
        add_row(at + 2u * LANES, x, totals[2]),
        add_row(at + 3u * LANES, x, totals[3]),
    );
}

@compute @workgroup_size(THREADS)
fn matmul(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(group, TILE);
    load_codebook(thread);
    let first_run = (task.first_row + min(thread / 2u, task.rows - 1u)) * arguments.runs;
    let input = rounded_at(member_of(task, min(thread / 2u % TILE, task.count - 1u)));
    let place = thread % 2u * RUN_QUADS + thread / 2u;

    // Workgroup memory is twice as fast when two neighbours read the same address.
    let seat = (thread / 32u * 2u + thread % 2u) * LANES + thread / 2u % LANES;

    var upper = mat4x4<f32>();
    var lower = mat4x4<f32>();
    for (var pair = 0u; pair < arguments.runs; pair += 2u) {
        let run = min(pair + thread % 2u, arguments.runs - 1u);
        let at = input + run * 3u;
        let x = Rounded(rounded[at], rounded[at + 1u], bitcast<vec4<f32>>(rounded[at + 2u]));
        let w = decode(task.planes, first_run + run);
        workgroupBarrier();
        decoded[place] = w.low;
        decoded[place + ROWS] = w.high;
        decoded[place + 2u * ROWS] = bitcast<vec4<u32>>(w.factors);
        if thread < 2u * TILE {
            let own = thread / 8u * FOUR_QUADS + thread % 8u * 3u;
            inputs[own] = x.low;
            inputs[own + 1u] = x.high;
            inputs[own + 2u] = bitcast<vec4<u32>>(x.factors);
        }
        workgroupBarrier();
        if first_member(seat) < task.count {
            for (var side = 0u; side < min(2u, arguments.runs - pair); side++) {
                let first = seat / LANES * FOUR_QUADS + side * 3u;
                let four = FourInputs(input_of(first), input_of(first + 6u), input_of(first + 12u), input_of(first + 18u));
                let row = side * RUN_QUADS + seat % LANES;
                upper = add_rows(row, four, upper);
                lower = add_rows(row + 4u * LANES, four, lower);
            }
        }
    }
    store_tile(task, seat, transpose(upper), transpose(lower));
}
