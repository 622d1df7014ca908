// The nibbles in order, with the exponents in the second plane.

const HALVES = false;

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let w = load16(planes.x + run * 16u);
    return uniform_run(sixteen_in_order(w.xy), sixteen_in_order(w.zw), mxfp4_scale(load1(planes.y + run)), 0.0);
}
