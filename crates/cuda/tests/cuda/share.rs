//! The CPU's share of the misses, and the paced bus.

use std::time::Instant;

use spillway_cuda::{Cuda, InstructionSet, Processor};
use spillway_formats::{Encoding, Float, TensorScale};
use spillway_ops::{
    Backend, CpuShare, Device, ExpertBiases, Gating, Mixture, MixtureId, Operation, Rows, Shares,
    Transform,
};
use spillway_reference::conformance::{Weights, usual_encodings};

/// Too many for a long chunk to prefetch them all.
const EXPERTS: usize = 6;
const PER_TOKEN: usize = 2;
/// More than the card takes as a few, and for some experts more than the CPU takes at once.
const LONG: usize = 41;
const WIDEST: usize = 512;

/// A layer whose rows have more than one segment, and if they can, a last one that is short.
fn plain(weights: &mut Weights, encodings: [Encoding; 3]) -> Mixture {
    let block = encodings.map(Encoding::block_weights).into_iter().fold(32, usize::max);
    let [width, hidden] = [288_usize, 96].map(|size| size.next_multiple_of(block));
    let experts = (0..EXPERTS).map(|_| weights.expert(width, hidden, encodings)).collect();
    Mixture::plain(experts, PER_TOKEN, true)
}

/// With so few slots that nearly every pick misses.
fn load(cuda: Cuda, weights: &Weights) -> Box<dyn Backend> {
    let scratch_floats = LONG * (2 * WIDEST + EXPERTS);
    let shares = Shares { tokens: LONG, scratch_floats, slots: PER_TOKEN, ..Shares::default() };
    let mut backend =
        Box::new(cuda).load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
    backend.reserve(shares).unwrap();
    backend
}

/// One pass through a layer. The `floats` are its input, and then its logits.
fn mix(
    backend: &mut dyn Backend,
    (layer, width): (usize, usize),
    count: usize,
    floats: &[f32],
) -> Vec<f32> {
    let x = Rows { start: 0, count, width };
    let logits = Rows { start: x.floats().end, count, width: EXPERTS };
    let residual = Rows { start: logits.floats().end, ..x };
    let mut outputs = vec![0.0; count * width];
    [x, logits].into_iter().for_each(|rows| backend.write(rows, &floats[rows.floats()]));
    backend.write(residual, &outputs);
    let pass = [
        Operation::BeginPass { tokens: count },
        Operation::Route { mixture: MixtureId(layer), logits },
        Operation::Mix { residual, x, scale: 1.0 },
        Operation::EndPass,
    ];
    pass.into_iter().for_each(|operation| backend.run(operation).unwrap());
    backend.read(residual, &mut outputs).unwrap();
    outputs
}

/// Compares every layer on the card alone with each share and each instruction set.
fn assert_shares_agree(mut weights: Weights) {
    let processors = InstructionSet::ALL.into_iter().filter_map(|set| Processor::with(set, 3));
    let helpers = processors.map(|processor| (processor, CpuShare::All));
    let half = Processor::new(2).expect("this test needs AVX2");
    let helped = helpers.chain([(half, CpuShare::Half)]).map(|(processor, share)| {
        (share, load(crate::cuda().helped_by(Some(processor), share), &weights))
    });
    let (mut helped, mut alone) = (Vec::from_iter(helped), load(crate::cuda(), &weights));
    let shapes = Vec::from_iter(weights.manifest.mixtures.iter().map(Mixture::shape));
    for count in [LONG, 1, 3] {
        for (layer, shape) in shapes.iter().enumerate() {
            let width = shape.expert.gate.columns;
            let mut floats = weights.floats(count * (width + EXPERTS), 2.0);
            if count == LONG {
                // Tokens that have no scale, that saturate the activation, and that are lost.
                floats[..width].fill(0.0);
                floats[width..2 * width].iter_mut().for_each(|float| *float *= 300.0);
                floats[3 * width - 7] = f32::NAN;
            }
            let expected = mix(&mut *alone, (layer, width), count, &floats);
            assert!(expected[(count - 1) * width..].iter().all(|float| float.is_normal()));
            for (share, backend) in &mut helped {
                let actual = mix(&mut **backend, (layer, width), count, &floats);
                let agree =
                    |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
                assert!(
                    actual.iter().zip(&expected).all(agree),
                    "{share:?} of {count} tokens: {shape:?}"
                );
                // No expert of a long chunk goes up unless the card is to compute it.
                let has_copied = backend.index().heat().any(|(_, is_cached)| is_cached);
                assert!(count != LONG || has_copied == (*share == CpuShare::Half), "{shape:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn the_cpu_gives_every_quantized_encoding_the_cards_bits() {
    let mut weights = Weights::new(2);
    let groups = [32, 128].map(|group| Encoding::Affine { bits: 4, group, float: Float::F16 });
    for encoding in usual_encodings().filter(|encoding| !encoding.is_float()).chain(groups) {
        let mixture = plain(&mut weights, [encoding; 3]);
        weights.mixture(mixture);
    }
    assert_shares_agree(weights);
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn the_cpu_gives_every_kind_of_expert_the_cards_bits() {
    let mut weights = Weights::new(3);
    let clamped = Gating::Clamped { slope: 1.7, limit: 1.5 };
    for (gating, is_biased, interleaved) in [
        (Gating::Gelu, false, false),
        (Gating::ClampedSilu { limit: 0.5 }, false, false),
        (Gating::Softcapped { gate_cap: 0.4, up_cap: 1.5 }, true, false),
        (clamped, true, false),
        (clamped, true, true),
        (Gating::Silu, false, true),
    ] {
        let mixture = plain(&mut weights, [Encoding::Q8_0, Encoding::Q4_1, Encoding::Mxfp4Planar]);
        let down = mixture.experts[0].down;
        let mut vector = |floats| weights.vector(EXPERTS * floats / 4, 4, Transform::None);
        let gate = vector(down.columns * if interleaved { 2 } else { 1 });
        let up = if interleaved { gate } else { vector(down.columns) };
        let biases = is_biased.then(|| ExpertBiases { gate, up, down: vector(down.rows) });
        weights.mixture(Mixture { gating, interleaved, biases, ..mixture });
    }
    for scale in [TensorScale::Factor, TensorScale::Divisor, TensorScale::Largest] {
        weights.tensor_scale = Some(scale);
        let mixture = plain(&mut weights, [Encoding::Nvfp4Planar; 3]);
        weights.mixture(mixture);
    }
    assert_shares_agree(weights);
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn the_cpu_has_no_share_and_takes_no_memory_without_a_twin() {
    let wide_scales = Encoding::Affine { bits: 4, group: 64, float: Float::F32 };
    for (encodings, has_twin) in [
        ([Encoding::Q4_0; 3], true),
        ([Encoding::Q4_0, Encoding::Q4_0, Encoding::Float(Float::Bf16)], false),
        ([Encoding::Q4_0, Encoding::Q2_0, Encoding::Q4_0], false),
        ([wide_scales; 3], false),
    ] {
        let mut weights = Weights::new(4);
        let mixture = plain(&mut weights, encodings);
        weights.mixture(mixture);
        let helped = crate::cuda().helped_by(Processor::new(2), CpuShare::All);
        let [with, without] =
            [&helped, &crate::cuda()].map(|it| it.costs(&weights.manifest).unwrap());
        assert_eq!(with.cpu_share_threads == 2, has_twin, "{encodings:?}");
        assert_eq!(with.host_bytes > without.host_bytes, has_twin, "{encodings:?}");
    }
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn a_paced_bus_is_no_faster_than_it_is_told() {
    const BYTES_PER_SECOND: u64 = 1_000_000;
    let mut weights = Weights::new(5);
    let mixture = plain(&mut weights, [Encoding::Q8_0; 3]);
    let bytes: usize = mixture.experts[0].parts().iter().map(|part| part.bytes).sum();
    let mixture = weights.mixture(mixture);
    let mut backend = load(crate::cuda().paced(Some(BYTES_PER_SECOND)), &weights);
    let start = Instant::now();
    backend.preload(mixture, &[0, 1]).unwrap();
    let rate = 2.0 * bytes as f64 / start.elapsed().as_secs_f64();
    assert!(rate < 1.01 * BYTES_PER_SECOND as f64, "{rate}");
}
