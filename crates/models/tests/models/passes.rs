//! What a pass asks of a back end.

use std::ops::ControlFlow;

use spillway_models::{Model, Pass, Run};
use spillway_ops::{
    Attention, Convolution, GatedDelta, MatrixId, MixtureId, Norm, Operations, Result, Rows,
    Rowwise, Selection,
};

use crate::{FAMILIES, fixture, load};

/// Checks that no call's rows overlap, and notes how far they reach. It never allocates.
#[derive(Default)]
struct Watcher {
    end: usize,
    most_projected_rows: usize,
    fewest_mixed_rows: Option<usize>,
    mixes: usize,
    routed: bool,
    shared_outside_reads: bool,
}

impl Watcher {
    fn touch(&mut self, rows: &[Rows]) {
        for (index, floats) in rows.iter().map(|rows| rows.floats()).enumerate() {
            self.end = self.end.max(floats.end);
            for other in rows[..index].iter().map(|rows| rows.floats()) {
                assert!(floats.end <= other.start || other.end <= floats.start, "{rows:?}");
            }
        }
    }
}

impl Operations for Watcher {
    fn write(&mut self, rows: Rows, floats: &[f32]) {
        assert_eq!(rows.floats().len(), floats.len());
        self.touch(&[rows]);
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        self.write(rows, floats);
        Ok(())
    }

    fn rms_norm(&mut self, out: Rows, x: Rows, _: Norm) {
        self.touch(&[out, x]);
    }

    fn project(&mut self, out: Rows, x: Rows, _: MatrixId) {
        self.most_projected_rows = self.most_projected_rows.max(x.count);
        self.touch(&[out, x]);
    }

    fn product(&mut self, out: Rows, x: Rows, weights: Rows) {
        self.touch(&[out, x, weights]);
    }

    fn rowwise(&mut self, x: Rows, operation: Rowwise) {
        let [first, second] = operation.inputs().map(|rows| rows.unwrap_or(Rows::NONE));
        self.touch(&[x, first, second]);
    }

    fn select(&mut self, out: Rows, selection: &Selection) {
        self.touch(&[
            out,
            selection.queries,
            selection.keys,
            selection.angles,
            selection.group_angles,
        ]);
    }

    fn convolve(&mut self, out: Rows, convolution: &Convolution) {
        self.touch(&[out, convolution.input]);
    }

    fn add_scaled(&mut self, x: Rows, y: Rows, _: f32) {
        self.touch(&[x, y]);
    }

    fn swiglu(&mut self, gate: Rows, up: Rows) {
        self.touch(&[gate, up]);
    }

    fn add_gated(&mut self, x: Rows, y: Rows, gate: Rows) {
        self.shared_outside_reads |= !self.routed;
        self.touch(&[x, y, gate]);
    }

    fn attend(&mut self, out: Rows, attention: &Attention) {
        self.touch(&[out, attention.queries, attention.keys, attention.values, attention.angles]);
    }

    fn gated_delta(&mut self, out: Rows, delta: &GatedDelta) {
        self.touch(&[out, delta.mixed, delta.gate, delta.alpha, delta.beta]);
    }

    fn route(&mut self, _: MixtureId, logits: Rows) -> Result<()> {
        self.routed = true;
        self.touch(&[logits]);
        Ok(())
    }

    fn mix(&mut self, residual: Rows, x: Rows, _: f32) -> Result<()> {
        assert!(std::mem::take(&mut self.routed));
        self.mixes += 1;
        self.fewest_mixed_rows = Some(self.fewest_mixed_rows.unwrap_or(x.count).min(x.count));
        self.touch(&[residual, x]);
        Ok(())
    }
}

fn models() -> [Model; 6] {
    FAMILIES.map(|family| load(&fixture(family).join("hf")).unwrap())
}

fn watch(model: &Model, tokens: usize, block_tokens: usize, logits: &mut [f32]) -> Watcher {
    let runs = &[Run { position: 3, tokens, ..Run::default() }];
    let (mut watcher, pass) = (Watcher::default(), Pass { runs, images: &[], block_tokens });
    let flow = model.forward(&mut watcher, pass, &mut |_| ControlFlow::Continue(()));
    assert!(flow.unwrap().is_continue());
    let rows = tokens - logits.len() / model.vocabulary_size()..tokens;
    model.logits(&mut watcher, pass, rows, logits).unwrap();
    watcher
}

#[test]
fn scratch_floats_is_exactly_what_a_pass_touches_and_never_falls() {
    let mut random = fastrand::Rng::with_seed(1);
    for model in models() {
        for _ in 0..40 {
            let (tokens, block) = (random.usize(1..600), random.usize(1..400));
            let rows = random.usize(1..=tokens);
            let floats = model.scratch_floats(tokens, block, rows);
            let logits = &mut vec![0.0; rows * model.vocabulary_size()];
            assert_eq!(watch(&model, tokens, block, logits).end, floats);
            assert!(model.scratch_floats(tokens + 1, block, rows) >= floats);
            assert!(model.scratch_floats(tokens, block + 1, rows) >= floats);
            assert!(model.scratch_floats(tokens, block, rows + 1) >= floats);
        }
    }
}

#[test]
fn dense_work_goes_by_blocks_and_routed_experts_get_the_whole_chunk() {
    for model in models() {
        let watcher = watch(&model, 1000, 64, &mut vec![0.0; model.vocabulary_size()]);
        assert_eq!((watcher.most_projected_rows, watcher.fewest_mixed_rows), (64, Some(1000)));
        assert_eq!(watcher.mixes, model.layers());
        assert!(!watcher.shared_outside_reads);
    }
}

#[test]
fn a_pass_never_calls_the_allocator() {
    for model in models() {
        let mut logits = vec![0.0; model.vocabulary_size()];
        for tokens in [1, 300] {
            let heap = allocation_counter::measure(|| {
                let end = watch(&model, tokens, 16, &mut logits).end;
                assert_eq!(model.scratch_floats(tokens, 16, 1), end);
            });
            assert_eq!(heap.count_total, 0);
        }
    }
}

#[test]
fn a_pass_stops_after_the_layer_that_is_asked() {
    let [model, ..] = models();
    let (mut watcher, mut seen) = (Watcher::default(), Vec::new());
    let pass = Pass { runs: &[Run { tokens: 4, ..Run::default() }], images: &[], block_tokens: 4 };
    let flow = model.forward(&mut watcher, pass, &mut |layers| {
        seen.push(layers);
        if layers == 2 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert!(flow.unwrap().is_break());
    assert_eq!((seen, watcher.mixes), (vec![1, 2], 2));
}

#[test]
fn a_model_can_be_shared_between_threads() {
    let [model, ..] = models();
    let model = std::sync::Arc::new(model);
    assert_eq!(std::thread::spawn(move || model.layers()).join().unwrap(), 3);
}
