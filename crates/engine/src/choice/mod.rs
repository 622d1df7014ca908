//! The choice of a back end: the first GPU that fits the model, passes a self-test and is predicted
//! to beat the CPU. wgpu is not tried once CUDA has done so, since it would find the same card.

mod drivers;
mod evidence;
mod reasons;

pub use self::drivers::count_leftovers;
pub use self::reasons::Choice;

use std::time::Duration;

use spillway_ops::Device;
use spillway_reference::conformance::checks::Check;

use self::drivers::PREFERRED;
use self::evidence::{Evidence, Identity};
use crate::capacity::Capacity;
use crate::estimate::Supply;
use crate::machine::{self, Machine};
use crate::planner::{AUTOMATIC_PERCENT, Planner};
use crate::probe::{Speeds, WEIGHT_BYTES};
use crate::trial::{Fault, Probe, Task, Trial};
use crate::{Backend, Error, ErrorKind, Estimate, Fix, Model, Options, Result, Setting, device};

/// Several times what a driver should need to compile a model's kernels.
const PATIENCE: Duration = Duration::from_secs(60);
/// A trial's own program, and its cases with the reference's results.
const TRIAL_BYTES: u64 = 96 << 20;
/// The largest that a model's dense weights cover is timed, so it fits wherever they do.
const PROBE_BYTES: [u64; 3] = [WEIGHT_BYTES, WEIGHT_BYTES / 8, 1 << 20];

/// Back ends are compared by the time for a prompt of 1,000 tokens and an answer of so many.
const ANSWER_TOKENS: f64 = 500.0;
/// A usual NVMe disk. Timing the model's own would cost every start, and differ before a download.
const SUPPLY: Supply = Supply { disk_bytes_per_second: 3e9, fresh_bytes_per_second: f64::INFINITY };

/// An open device, and what the budgets have room for on it.
pub struct Candidate {
    pub device: Box<dyn Device>,
    pub capacity: Capacity,
}

/// What is known of a GPU that fits the model.
enum Verdict {
    /// With the CPU's time over its own, unless the CPU cannot run the model.
    Sound(Box<Candidate>, Option<f64>),
    Slower(f64),
    Unfit(String),
}

pub struct Chooser<'a> {
    pub model: &'a Model,
    pub options: &'a Options,
    pub machine: Machine,
    /// Hears of the hardware before it is checked.
    pub on_check: &'a mut dyn FnMut(&str),
}

impl Chooser<'_> {
    /// Goes on from `choice`, which may have passed over some back ends already.
    pub fn choose(mut self, mut choice: Choice) -> Result<(Candidate, Option<Choice>)> {
        let options = self.options;
        if options.backend != Backend::Auto {
            return Ok((self.fit(device::find(options.backend, options)?, 0)?, None));
        }
        // Someone who sized the card's budget wants to hear why it does not work.
        let mut insists = options.gpu_memory.is_some();
        let mut slower = None;
        for backend in PREFERRED {
            if choice.has_passed_over(backend) {
                insists = false;
                continue;
            }
            let Ok(device) = drivers::count_search(backend, || device::find(backend, options))
            else {
                continue;
            };
            let hardware = device.description();
            let verdict = match self.fit(device, drivers::bytes_before(backend)) {
                Ok(candidate) => self.weigh(backend, candidate),
                Err(error) if insists || error.kind() == ErrorKind::Request => return Err(error),
                Err(error) => Verdict::Unfit(unfitness(&error)),
            };
            insists = false;
            match verdict {
                Verdict::Sound(candidate, speedup) => {
                    choice.settle(backend, &hardware, &merit(speedup));
                    return Ok((*candidate, choice.finish(Evidence::has_grown())));
                }
                Verdict::Slower(speedup) => {
                    let reason = format!("should take {} times as long", figure(speedup.recip()));
                    choice.pass_over(backend, &hardware, &(reason + " as the CPU"), false);
                    slower.get_or_insert(backend);
                }
                Verdict::Unfit(reason) => choice.pass_over(backend, &hardware, &reason, true),
            }
        }
        let candidate = match (self.open(Backend::Cpu), slower) {
            // A later driver has taken the room that the CPU had.
            (Err(_), Some(backend)) => {
                let candidate = self.open(backend)?;
                choice.settle(backend, &candidate.device.description(), &merit(None));
                candidate
            }
            (cpu, _) => cpu.map_err(|error| choice.explain(error))?,
        };
        Ok((candidate, choice.finish(Evidence::has_grown())))
    }

    fn open(&self, backend: Backend) -> Result<Candidate> {
        self.fit(device::find(backend, self.options)?, drivers::bytes_before(backend))
    }

    /// `driver_bytes` are what looking for other devices has left resident.
    fn fit(&self, device: Box<dyn Device>, driver_bytes: u64) -> Result<Candidate> {
        let (model, options) = (self.model, self.options);
        let mut costs = device.costs(model.network().manifest())?;
        costs.host_bytes += driver_bytes;
        Ok(Candidate { device, capacity: Planner { model, options, costs }.plan(self.machine)? })
    }

    /// Finds out whatever is not known yet.
    fn weigh(&mut self, backend: Backend, Candidate { device, capacity }: Candidate) -> Verdict {
        let (mut evidence, identity) = (Evidence::read(self.options), Identity::of(&*device));
        let checks =
            Check::all_for(self.model.network().manifest(), self.model.check_vision().is_ok());
        let untested = match evidence.untested(&identity, &checks) {
            Ok(untested) => untested,
            Err(fault) => return Verdict::Unfit(blame(&fault)),
        };
        let (probe, mut device) = (self.probe(), Some(device));
        let untimed = evidence.speeds(&identity, probe).is_none().then_some(probe);
        if !untested.is_empty() || untimed.is_some() {
            // The budgets have no room for it beside the trial's.
            let hardware = device.take().map(|device| device.description());
            (self.on_check)(&hardware.unwrap_or_default());
            let has_room = self.has_room_for_a_child(&capacity, probe);
            let trial = Trial { backend, options: self.options, patience: PATIENCE, has_room };
            let task = Task::Vet { checks: untested.clone(), probe: untimed };
            let (outcome, left_bytes) = drivers::growth(|| trial.run(task));
            // What a child leaves is too little to count, but would round up to a step.
            drivers::add(backend, if left_bytes > 1 << 20 { left_bytes } else { 0 });
            match outcome {
                Ok(findings) => {
                    evidence.add_passed(&identity, untested);
                    findings.speeds.inspect(|&it| evidence.add_speeds(&identity, probe, it));
                }
                Err(fault) => {
                    evidence.add_fault(&identity, &checks, &fault);
                    return Verdict::Unfit(blame(&fault));
                }
            }
        }
        let seconds = evidence.speeds(&identity, probe).map(|it| self.seconds(&capacity, it));
        let speedup =
            self.cpu_seconds(&mut evidence, probe).zip(seconds).map(|(cpu, own)| cpu / own);
        if let Some(speedup) = speedup.filter(|&speedup| speedup < 1.0) {
            return Verdict::Slower(speedup);
        }
        match device.map_or_else(|| self.open(backend), |device| Ok(Candidate { device, capacity }))
        {
            Ok(candidate) => Verdict::Sound(Box::new(candidate), speedup),
            Err(error) => Verdict::Unfit(unfitness(&error)),
        }
    }

    fn probe(&self) -> Probe {
        let manifest = self.model.network().manifest();
        let dense_bytes: usize = manifest.matrices.iter().map(|matrix| matrix.bytes()).sum();
        let bytes = PROBE_BYTES.into_iter().find(|&bytes| bytes <= dense_bytes as u64);
        Probe::new(manifest.typical_encoding(), bytes.unwrap_or(PROBE_BYTES[2]))
    }

    /// A child has a driver of its own, beside what this process has kept of the first.
    fn has_room_for_a_child(
        &self,
        Capacity { arena, budgets, .. }: &Capacity,
        probe: Probe,
    ) -> bool {
        let costs = arena.costs;
        let shared_bytes = costs.card_bytes.map_or(costs.overhead_bytes + probe.bytes, |_| 0);
        // An automatic budget stops at what the model can use, which is no limit of the user's.
        let automatic_bytes = match self.options.memory.or(self.options.memory_limit) {
            Some(_) => 0,
            None => self.machine.free_bytes / 100 * AUTOMATIC_PERCENT,
        };
        machine::resident_bytes() + TRIAL_BYTES + costs.host_bytes + shared_bytes
            <= budgets.host_bytes.max(automatic_bytes)
    }

    /// None if the CPU cannot run the model.
    fn cpu_seconds(&self, evidence: &mut Evidence, probe: Probe) -> Option<f64> {
        let Candidate { device, capacity } = self.open(Backend::Cpu).ok()?;
        let identity = Identity::of(&*device);
        if evidence.speeds(&identity, probe).is_none() {
            let trial = Trial {
                backend: Backend::Cpu,
                options: self.options,
                patience: PATIENCE,
                has_room: false,
            };
            let findings = trial.run(Task::Vet { checks: Vec::new(), probe: Some(probe) });
            evidence.add_speeds(&identity, probe, findings.ok()?.speeds?);
        }
        evidence.speeds(&identity, probe).map(|speeds| self.seconds(&capacity, speeds))
    }

    fn seconds(&self, capacity: &Capacity, speeds: Speeds) -> f64 {
        let estimate = Estimate::of(capacity, self.options, speeds, SUPPLY);
        estimate.first_token_seconds + ANSWER_TOKENS / estimate.decode_tokens_per_second
    }
}

fn merit(speedup: Option<f64>) -> String {
    let comparison = speedup.map_or("the CPU cannot run this model as asked".into(), |speedup| {
        format!("should be {} times as fast as the CPU", figure(speedup))
    });
    format!("passed its self-test, and {comparison}")
}

fn figure(ratio: f64) -> String {
    format!("{ratio:.*}", usize::from(ratio < 10.0))
}

fn blame(fault: &Fault) -> String {
    match fault {
        Fault::Wrong(..) => format!("failed its self-test in {fault}"),
        Fault::Untried(_) => format!("could not be tested: {fault}"),
        Fault::Broken(_) | Fault::Hung { .. } => format!("failed its self-test: {fault}"),
    }
}

/// The error's own line may name a setting, which each caller words differently.
fn unfitness(error: &Error) -> String {
    match error.fixes().first() {
        Some(Fix::Set(Setting::GpuMemory, size)) => format!("needs {size} of the card's memory"),
        Some(Fix::Set(Setting::Memory | Setting::MemoryLimit, size)) => {
            format!("needs a memory budget of {size}")
        }
        _ => format!("cannot run this model: {}", error.cause()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::KeyValueBits;

    /// Between them they have every kind of layer.
    const MODELS: [&str; 5] =
        ["qwen35/mixed.gguf", "qwen4/f16.gguf", "gemma4/hf", "gpt-oss/hf", "granite/mlx-4bit"];

    fn passes_the_checks_of(models: &[&str], backend: Backend) {
        let mut checks = vec![Check::TensorScales];
        for name in models {
            let path = format!("{}/../../fixtures/models/{name}", env!("CARGO_MANIFEST_DIR"));
            let needed = Check::all_for(Model::open(path).unwrap().network().manifest(), true);
            checks.retain(|check| !needed.contains(check));
            checks.extend(needed);
        }
        let kinds =
            ["Scratch", "Products", "Affine", "Clamped", "Gelu", "Routing", "Sparse", "Delta"];
        let names = format!("{checks:?}");
        assert!(kinds.iter().all(|kind| names.contains(kind)), "{names}");
        // A child gets them as JSON.
        let checks: Vec<Check> =
            serde_json::from_str(&serde_json::to_string(&checks).unwrap()).unwrap();
        assert_eq!(format!("{checks:?}"), names);
        let is_attention = |check: &Check| format!("{check:?}").contains("Attention");
        let attention = checks.iter().copied().filter(is_attention).collect();
        for (key_value_bits, checks) in
            [(KeyValueBits::Sixteen, checks), (KeyValueBits::Eight, attention)]
        {
            let options = &Options { backend, key_value_bits, ..Options::default() };
            let trial = Trial { backend, options, patience: 10 * PATIENCE, has_room: false };
            if key_value_bits == KeyValueBits::Sixteen || device::find(backend, options).is_ok() {
                trial.run(Task::Vet { checks, probe: None }).unwrap();
            }
        }
    }

    #[test]
    fn the_cpu_passes_the_checks_of_every_family() {
        passes_the_checks_of(&MODELS, Backend::Cpu);
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn a_gpu_passes_the_checks_of_every_family() {
        // lavapipe would take long to compile the first one's many encodings.
        passes_the_checks_of(&MODELS[1..], Backend::Gpu);
    }

    #[test]
    #[ignore = "needs an NVIDIA card or the emulated driver"]
    fn cuda_passes_the_checks_of_every_family() {
        passes_the_checks_of(&MODELS, Backend::Cuda);
    }
}
