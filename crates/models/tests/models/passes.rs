//! What a pass asks of a back end.

use std::ops::ControlFlow;

use spillway_models::{Model, Pass, Run};
use spillway_ops::{Error, Factor, Operation, Operations, Result, Rows};

use crate::{FAMILIES, fixture, load};

/// Notes how far rows reach, and never allocates. It checks that no operation's rows overlap, that
/// the routed experts get a whole pass, and that the shared one runs while they are being read.
#[derive(Default)]
struct Watcher {
    end: usize,
    most_projected_rows: usize,
    /// The tokens of the pass that has begun and not ended.
    pass: Option<usize>,
    mixes: usize,
    routed: bool,
    failing_mix: Option<usize>,
    /// The rows from which prefetches asked for a prediction after a norm.
    normed_for_prefetch: Option<Rows>,
}

impl Operations for Watcher {
    fn run(&mut self, operation: Operation) -> Result<()> {
        for (index, rows) in operation.operands().enumerate() {
            self.end = self.end.max(rows.floats().end);
            let overlaps = operation.operands().take(index).any(|other| other.overlaps(rows));
            assert!(!overlaps, "{operation:?}");
        }
        match operation {
            Operation::BeginPass { tokens } => assert!(self.pass.replace(tokens).is_none()),
            Operation::EndPass => assert!(self.pass.take().is_some()),
            Operation::Project { x, .. } => {
                self.most_projected_rows = self.most_projected_rows.max(x.count);
            }
            Operation::Add { factor: Factor::Gate(_), .. } => assert!(self.routed),
            Operation::Prefetch { x, norm: Some(_), .. } => {
                assert_eq!(*self.normed_for_prefetch.get_or_insert(x), x);
            }
            Operation::Route { .. } => self.routed = true,
            Operation::Mix { x, .. } => {
                assert!(std::mem::take(&mut self.routed) && self.pass == Some(x.count));
                self.mixes += 1;
                if self.failing_mix == Some(self.mixes) {
                    return Err(Error::Device("lost".into()));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn write(&mut self, rows: Rows, floats: &[f32]) {
        assert_eq!(rows.floats().len(), floats.len());
        self.end = self.end.max(rows.floats().end);
    }

    fn read(&mut self, rows: Rows, floats: &mut [f32]) -> Result<()> {
        self.write(rows, floats);
        Ok(())
    }
}

fn models() -> [Model; FAMILIES.len()] {
    FAMILIES.map(|family| load(&fixture(family).join("hf")).unwrap())
}

fn routed_layers(model: &Model) -> usize {
    model.manifest().order().count() - usize::from(model.has_drafts())
}

fn watch(model: &Model, tokens: usize, block_tokens: usize, logits: &mut [f32]) -> Watcher {
    let runs = &[Run { position: 3, tokens, ..Run::default() }];
    let (mut watcher, pass) = (Watcher::default(), Pass { runs, images: &[], block_tokens });
    let flow = model.forward(&mut watcher, pass, &mut |_| ControlFlow::Continue(()));
    assert!(flow.unwrap().is_continue() && watcher.pass.is_none());
    let rows = tokens - logits.len() / model.vocabulary_size()..tokens;
    let shortlist_floats = rows.len() * spillway_ops::shortlist::floats(model.vocabulary_size());
    let made = model.logits(&mut watcher, pass, rows).unwrap();
    model.read_logits(&mut watcher, made, &mut logits[..shortlist_floats]).unwrap();
    model.read_logits(&mut watcher, made, logits).unwrap();
    watcher
}

#[test]
fn scratch_floats_is_a_tight_bound_on_what_a_pass_touches_and_never_falls() {
    const SLACK_FLOATS: usize = 128;
    let mut random = fastrand::Rng::with_seed(1);
    for model in models() {
        for most in [2, 8, 40, 600].repeat(15) {
            let (tokens, block) = (random.usize(1..most), random.usize(1..most));
            let rows = random.usize(1..=tokens);
            let floats = model.scratch_floats(tokens, block, rows);
            let logits = &mut vec![0.0; rows * model.vocabulary_size()];
            let end = watch(&model, tokens, block, logits).end;
            assert!((end..end + SLACK_FLOATS).contains(&floats), "{floats} for {end}");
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
        assert_eq!((watcher.most_projected_rows, watcher.mixes), (64, routed_layers(&model)));
    }
}

#[test]
fn a_prefetch_with_a_norm_names_the_residual_stream() {
    let mut checked = 0;
    for model in models() {
        let watcher = watch(&model, 5, 4, &mut vec![0.0; model.vocabulary_size()]);
        if let Some(rows) = watcher.normed_for_prefetch {
            assert_eq!(rows, model.frame(5).x);
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
fn a_pass_never_calls_the_allocator() {
    for model in models() {
        let mut logits = vec![0.0; model.vocabulary_size()];
        for tokens in [1, 300] {
            let heap = allocation_counter::measure(|| {
                let end = watch(&model, tokens, 16, &mut logits).end;
                assert!(model.scratch_floats(tokens, 16, 1) >= end);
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
    assert_eq!((seen, watcher.mixes, watcher.pass), (vec![1, 2], 2, None));
}

#[test]
fn a_pass_stops_at_the_operation_that_fails() {
    for model in models() {
        let (mut watcher, mut layers) = (Watcher { failing_mix: Some(2), ..Watcher::default() }, 0);
        let runs = &[Run { tokens: 4, ..Run::default() }];
        let flow =
            model.forward(&mut watcher, Pass { runs, images: &[], block_tokens: 4 }, &mut |done| {
                layers = done;
                ControlFlow::Continue(())
            });
        assert!(matches!(flow, Err(Error::Device(_))));
        let dense_layers = model.layers() - routed_layers(&model);
        assert_eq!((layers, watcher.mixes), (1 + dense_layers, 2));
    }
}

#[test]
fn a_model_can_be_shared_between_threads() {
    let [model, ..] = models();
    let model = std::sync::Arc::new(model);
    assert_eq!(std::thread::spawn(move || model.layers()).join().unwrap(), 3);
}
