//! The twin's threads and memory.

use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use spillway_cpu::InstructionSet;
use spillway_cpu::parts::{Pool, STACK_BYTES};
use spillway_ops::{Manifest, Mixture, Result};
use spillway_store::{Error, Files, Lease};

use crate::experts::{Job, Work};
use crate::input::{RUN, Run, Segment};
use crate::layer::{Layer, orders};
use crate::product::MOST_TOKENS;

/// The pool's threads park after 300 µs without a call, and waking them takes longer than an expert.
/// So they are called at this interval, until they have had no work for about a token's time.
const CALL_INTERVAL: Duration = Duration::from_micros(120);
const AWAKE_TIME: Duration = Duration::from_millis(20);
/// Long enough for a spinning thread to see a call.
const CALL_TIME: Duration = Duration::from_micros(1);

/// A processor that has a twin, with a number of threads.
#[derive(Clone, Copy)]
pub struct Processor {
    compute: fn(&mut Pool, Work),
    pub threads: usize,
}

impl Processor {
    /// With the fastest kernels that it can run.
    pub fn new(threads: usize) -> Option<Self> {
        InstructionSet::ALL.into_iter().find_map(|set| Self::with(set, threads))
    }

    /// `None` if the instructions have no twin, or this processor lacks them.
    pub fn with(set: InstructionSet, threads: usize) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        use {
            crate::experts::compute,
            spillway_cpu::parts::{Avx2, Avx512, Isa},
        };
        let compute: Option<fn(&mut Pool, Work)> = match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Vnni => Avx512::detect(false).and(Some(compute::<Avx512>)),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => Avx2::detect(false).and(Some(compute::<Avx2>)),
            _ => None,
        };
        compute.map(|compute| Self { compute, threads: threads.max(1) })
    }

    /// The memory of a twin that takes up to so many `picks` at a time.
    pub fn bytes(self, manifest: &Manifest, picks: usize) -> usize {
        let biases = || Twin::mixtures(manifest).map(Layer::bias_bytes);
        let pick_bytes = most_runs(manifest) * size_of::<Run>() + size_of::<Job>();
        // One layer's biases are there twice while they are read.
        let bias_bytes = biases().sum::<usize>() + 2 * biases().fold(0, usize::max);
        self.threads * STACK_BYTES + picks * pick_bytes + bias_bytes
    }
}

/// Of a pick's input and its hidden row together.
fn most_runs(manifest: &Manifest) -> usize {
    let gates = Twin::mixtures(manifest).map(|mixture| mixture.experts[0].gate);
    gates.map(|gate| (gate.columns + gate.rows) / RUN).fold(0, usize::max)
}

pub struct Twin {
    compute: fn(&mut Pool, Work),
    pool: Pool,
    layers: Vec<Option<Layer>>,
    jobs: Vec<Job>,
    runs: Vec<Run>,
    /// When the threads last had work, and when they were last called.
    worked: Option<Instant>,
    called: Instant,
}

impl Twin {
    /// The layers whose experts have a twin.
    pub fn mixtures(manifest: &Manifest) -> impl Iterator<Item = &Mixture> {
        manifest.mixtures.iter().filter(|mixture| orders(mixture).is_some())
    }

    /// It takes up to so many `picks` at a time.
    pub fn new(
        processor: Processor,
        manifest: &Manifest,
        files: &Files,
        picks: usize,
    ) -> Result<Self> {
        let layers = manifest.mixtures.iter().map(|mixture| Layer::load(manifest, mixture, files));
        Ok(Self {
            compute: processor.compute,
            pool: Pool::new(processor.threads).map_err(Error::Thread)?,
            layers: layers.collect::<Result<_>>()?,
            jobs: Vec::with_capacity(picks),
            runs: vec![Run::zeroed(); picks * most_runs(manifest)],
            worked: None,
            called: Instant::now(),
        })
    }

    pub fn has(&self, layer: usize) -> bool {
        self.layers[layer].is_some()
    }

    /// Gives each of `picks` a row of `outputs`. Each of the `experts` has the next so many of them,
    /// and `tokens` are the layer's input.
    pub fn run(
        &mut self,
        layer: usize,
        (experts, count): (&[Lease], impl Fn(&Lease) -> usize),
        picks: &[u32],
        tokens: &[Segment],
        outputs: &mut [f32],
    ) {
        let layer = self.layers[layer].as_ref().expect("the layer has a twin");
        let mut end = 0;
        self.jobs.clear();
        for (expert, lease) in experts.iter().enumerate() {
            let start = end;
            end += count(lease);
            let job = |first| Job { expert, rows: first..end.min(first + MOST_TOKENS) };
            self.jobs.extend((start..end).step_by(MOST_TOKENS).map(job));
        }
        let gate = &layer.shape.expert.gate;
        assert!(end == picks.len() && outputs.len() == end * gate.columns);
        let (inputs, rest) = self.runs.split_at_mut(end * gate.columns / RUN);
        let (hidden, jobs) = (&mut rest[..end * gate.rows / RUN], &self.jobs);
        let work = Work { layer, experts, jobs, picks, tokens, inputs, hidden, outputs };
        (self.compute)(&mut self.pool, work);
        self.called = *self.worked.insert(Instant::now());
    }

    /// Keeps the threads from parking, if they have had work of late. Call it often.
    pub fn stay_awake(&mut self) {
        let Some(worked) = self.worked else { return };
        let now = Instant::now();
        if now > worked + AWAKE_TIME {
            self.worked = None;
        } else if now > self.called + CALL_INTERVAL {
            self.called = now;
            let linger = || {
                let start = Instant::now();
                while start.elapsed() < CALL_TIME {}
            };
            self.pool.run_beside(self.pool.threads(), |_| {}, linger);
        }
    }
}
