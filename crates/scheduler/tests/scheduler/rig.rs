//! Drives the scheduler and a fake as a back end would.
#![allow(unsafe_code)]

use spillway_formats::{Encoding, Extent, Float};
use spillway_ops::{MatrixId, Mixture, Result, Rows, Shares};
use spillway_reference::conformance::Weights;
use spillway_scheduler::{Caches, Routed, Scheduler};
use spillway_store::ExpertId;

use crate::fake::{FEW_TOKENS, Fake, Habits};

pub const LAYERS: usize = 4;
pub const EXPERTS: usize = 8;
pub const PER_TOKEN: usize = 2;
/// Enough to need a whole layer, by either rule.
pub const LONG: usize = 128;

#[derive(Clone, Copy, Debug)]
pub enum Memory {
    Card { host_slots: usize },
    Shared,
}

pub struct Rig<const RUNS_HITS: bool> {
    // First, as the scheduler requires.
    pub fake: Fake<RUNS_HITS>,
    pub scheduler: Scheduler,
    pub weights: Weights,
    pub random: fastrand::Rng,
    /// The chance in a hundred that a layer's prediction is right.
    pub accuracy: u8,
}

impl<const RUNS_HITS: bool> Rig<RUNS_HITS> {
    /// The layers' experts have three sizes.
    pub fn new(seed: u64, memory: Memory, habits: Habits) -> Self {
        let mut weights = Weights::new(seed);
        for hidden in [32, 96, 32, 64] {
            let expert = |_| weights.expert(32, hidden, [Encoding::Float(Float::F32); 3]);
            let experts = (0..EXPERTS).map(expert).collect();
            weights.mixture(Mixture::plain(experts, PER_TOKEN, true));
        }
        let (files, manifest) = (weights.open(), &weights.manifest);
        let read = |extent: Extent| {
            let mut bytes = vec![0; extent.bytes];
            files.read(extent, &mut bytes).unwrap();
            bytes
        };
        let layer = |it: &Mixture| it.experts.iter().map(|it| it.parts().map(read)).collect();
        let parts = manifest.mixtures.iter().map(layer).collect();
        let (caches, host_slots) = match memory {
            Memory::Card { host_slots } => {
                (Caches::on_card(manifest, 1, FEW_TOKENS).with_staging(2), host_slots)
            }
            Memory::Shared => (Caches::shared(manifest, 1, FEW_TOKENS), 0),
        };
        let ceiling = Shares { tokens: LONG, slots: LAYERS * EXPERTS, ..Shares::default() };
        // SAFETY: the fake is dropped first, and runs only while it is called.
        let scheduler = unsafe { Scheduler::new(&caches, &files, ceiling, host_slots) }.unwrap();
        let fake = Fake::new(seed, habits, caches, parts, scheduler.host().memory());
        Self { fake, scheduler, weights, random: fastrand::Rng::with_seed(seed), accuracy: 50 }
    }

    pub fn resize(&mut self, slots: usize) -> Result<()> {
        self.scheduler.settle(&mut self.fake)?;
        self.scheduler.resize(slots)?;
        Ok(())
    }

    pub fn preload(&mut self, layer: usize, experts: &[ExpertId]) -> Result<()> {
        self.scheduler.preload(&mut self.fake, layer, experts)
    }

    pub fn picks(&mut self, tokens: usize) -> Vec<ExpertId> {
        let token = |_| self.random.choose_multiple(0..EXPERTS as ExpertId, PER_TOKEN);
        (0..tokens).flat_map(token).collect()
    }

    /// A pass that is dropped after the router of so many layers, if it has more. Gives the picks.
    pub fn start_pass(&mut self, tokens: usize, layers: usize) -> Result<Vec<Vec<ExpertId>>> {
        let picks: Vec<_> = (0..LAYERS).map(|_| self.picks(tokens)).collect();
        let predict = |picks: &Vec<ExpertId>| match self.random.u8(..100) < self.accuracy {
            true => picks[..PER_TOKEN].to_vec(),
            false => self.picks(1),
        };
        self.fake.predictions = picks.iter().map(predict).collect();
        let Self { fake, scheduler, .. } = self;
        scheduler.begin_pass(fake, tokens)?;
        fake.log.outputs.clear();
        let x = Rows { start: 0, count: tokens, width: 32 };
        for (layer, picks) in picks.iter().enumerate() {
            scheduler.expect(layer, x, None, MatrixId(layer));
            let Routed { mailbox, is_resident } = scheduler.route(fake, layer, tokens);
            let has_table = is_resident || (RUNS_HITS && tokens <= FEW_TOKENS);
            let table = scheduler.index().slots_of(layer).filter(|_| has_table);
            fake.route(mailbox, picks, &table.collect::<Vec<_>>());
            if layer == layers {
                return Ok(Vec::new());
            }
            scheduler.mix(fake, x)?;
        }
        scheduler.end_pass(fake)?;
        Ok(picks)
    }

    /// A whole pass. Unless it fails, each pick has gone once through the bytes of its expert.
    pub fn pass(&mut self, tokens: usize) -> Result<()> {
        let picks = self.start_pass(tokens, usize::MAX)?;
        self.scheduler.settle(&mut self.fake)?;
        let log = &self.fake.log;
        assert_eq!(log.wrong_jobs, 0);
        assert_eq!(log.outputs.len(), LAYERS * tokens * PER_TOKEN);
        for (&(layer, pick), experts) in &log.outputs {
            assert_eq!(experts[..], [picks[layer][pick as usize]]);
        }
        Ok(())
    }
}
