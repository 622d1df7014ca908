// The nibbles in order, with the exponents in the second plane.

fn decode(planes: vec4<u32>, run: u32) -> Quants {
    let w = coded_run(load16(planes.x + run * 16u), mxfp4_scale(load1(planes.y + run)));
    return Quants(interleaved(w.low.xy, w.high.xy), interleaved(w.low.zw, w.high.zw), w.factors);
}
