//! Whole passes of a tiny model, where operations are joined and launches become graphs.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use spillway_cuda::Processor;
use spillway_formats::Catalog;
use spillway_models::{Model, Pass, Run};
use spillway_ops::{Backend, CpuShare, Device, SequenceId, Shares};
use spillway_store::Files;

const LONGEST: usize = 160;
const SEQUENCES: usize = 3;
const MIXED: &str = "qwen35/mixed.gguf";

struct Rig {
    model: Model,
    backend: Box<dyn Backend>,
}

impl Rig {
    /// With a slot for every expert, or with the fewest.
    fn new(name: &str, resident: bool) -> Self {
        Self::with_share(name, resident, CpuShare::None)
    }

    fn with_share(name: &str, resident: bool, share: CpuShare) -> Self {
        let mut cuda = crate::cuda().helped_by(Processor::new(2), share);
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models");
        let catalog = Catalog::open(&fixtures.join(name)).unwrap();
        let model = Model::new(&catalog).unwrap();
        let (manifest, files) = (model.manifest(), Arc::new(Files::open(catalog.files()).unwrap()));
        if share != CpuShare::None {
            assert!(cuda.costs(manifest).unwrap().cpu_share_threads > 0);
            cuda.set_host_slots(manifest.layout().experts());
        }
        let costs = cuda.costs(manifest).unwrap();
        let shares = Shares {
            positions: Shares::positions_for(SEQUENCES, costs.position_step),
            tokens: LONGEST,
            scratch_floats: model.scratch_floats(LONGEST, LONGEST, LONGEST),
            slots: if resident { manifest.layout().experts() } else { costs.minimum_slots },
        };
        let mut backend = Box::new(cuda).load(manifest, files, shares, &mut |_| ()).unwrap();
        backend.reserve(shares).unwrap();
        Self { model, backend }
    }

    /// The bits of the logits after each run. An input depends on its sequence and position.
    fn pass(&mut self, runs: &[Run]) -> Vec<u32> {
        let pass = Pass { runs, images: &[], block_tokens: LONGEST };
        let input = self.model.frame(pass.tokens()).embedded;
        let floats = runs.iter().flat_map(|run| {
            let places = run.position * input.width..(run.position + run.tokens) * input.width;
            places.map(|place| ((place * place + run.sequence.0) as f32).sin())
        });
        self.backend.write(input, &floats.collect::<Vec<_>>());
        let go_on = &mut |_| ControlFlow::Continue(());
        assert!(self.model.forward(&mut *self.backend, pass, go_on).unwrap().is_continue());
        let mut logits = vec![0.0; runs.len() * self.model.vocabulary_size()];
        let rows = pass.tokens() - runs.len()..pass.tokens();
        let made = self.model.logits(&mut *self.backend, pass, rows).unwrap();
        self.model.read_logits(&mut *self.backend, made, &mut logits).unwrap();
        assert!(logits.iter().all(|logit| logit.is_finite()));
        logits.into_iter().map(f32::to_bits).collect()
    }
}

fn run(sequence: usize, position: usize, tokens: usize) -> Run {
    Run { sequence: SequenceId(sequence), position, tokens, tentative: 0 }
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn a_batch_decodes_as_each_of_its_sequences_would_be_read() {
    // The second crosses into another span of attention, and the third is there already.
    const PROMPTS: [usize; SEQUENCES] = [3, 126, 140];
    const STEPS: usize = 4;
    for (name, resident) in [(MIXED, true), (MIXED, false), ("glm4/hf", true)] {
        let mut rig = Rig::new(name, resident);
        let mut read = |extra| -> Vec<u32> {
            (0..SEQUENCES).flat_map(|id| rig.pass(&[run(id, 0, PROMPTS[id] + extra)])).collect()
        };
        let expected = read(STEPS);
        read(0);
        let batch = |step| [0, 1, 2].map(|id| run(id, PROMPTS[id] + step, 1));
        let decoded: Vec<_> = (0..STEPS).map(|step| rig.pass(&batch(step))).collect();
        assert!(decoded[STEPS - 1] == expected, "{name}, resident: {resident}");
    }
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn a_card_with_room_completes_its_layers_and_still_counts_their_picks() {
    let mut rig = Rig::new(MIXED, true);
    for position in 0..40 {
        rig.pass(&[run(0, position, 1)]);
    }
    let (index, mixtures) = (rig.backend.index(), &rig.model.manifest().mixtures);
    let picks: usize = mixtures.iter().map(|layer| layer.experts_per_token).sum();
    let counters = index.counters();
    assert_eq!(counters.hits + counters.misses, 40 * picks as u64);
    assert!(index.heat().all(|(_, is_cached)| is_cached));
    assert!(counters.misses < index.capacity() as u64, "some came without being picked");
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn logits_do_not_depend_on_the_cpus_share() {
    let [none, others @ ..] =
        [CpuShare::None, CpuShare::Half, CpuShare::All, CpuShare::Auto].map(|share| {
            let (mut rig, mut end) = (Rig::with_share(MIXED, false, share), 0);
            [20, 1, 1, 1, 4, 1].map(|tokens| {
                end += tokens;
                rig.pass(&[run(0, end - tokens, tokens)])
            })
        });
    assert!(others.iter().all(|logits| *logits == none));
}
