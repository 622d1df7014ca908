//! What a trial does, and what comes of it.

use std::fmt;

use serde::{Deserialize, Serialize};
use spillway_formats::Encoding;
use spillway_ops::Device;
use spillway_reference::conformance::checks::{
    Check, Failure, Listed, QUANTIZED_TOLERANCE, caught,
};
use spillway_reference::conformance::{BEHAVIOURS, Subject};

use super::hardware;
use crate::probe::Speeds;
use crate::{Backend, KeyValueBits, Options, device};

/// Something to do on a back end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Opens it, and finds its [`Findings::facts`].
    Describe,
    /// Runs the behaviour of this name from the conformance suite.
    Conform(String),
    /// Runs the short self-test, and then finds the [`Findings::speeds`].
    Vet {
        /// There may be none.
        checks: Vec<Check>,
        /// What to time, if anything.
        probe: Option<Probe>,
    },
}

/// The products that are timed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    encoding: Listed,
    pub(crate) bytes: u64,
}

impl Probe {
    /// With about so many bytes of matrices.
    pub fn new(encoding: Encoding, bytes: u64) -> Self {
        Self { encoding: Listed::like(encoding), bytes }
    }

    pub(crate) fn measure(self, device: Box<dyn Device>) -> crate::Result<Speeds> {
        Speeds::measure_best(device, self.encoding.0, self.bytes)
    }
}

/// What a task that went well has found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// Each with its label.
    pub facts: Vec<(String, String)>,
    /// Those of the probe.
    pub speeds: Option<Speeds>,
}

/// How a task went wrong.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    /// A check gave a wrong result, and how.
    Wrong(Check, String),
    /// An error, a panic or a crash.
    Broken(String),
    /// It gave no answer.
    Hung {
        /// The wait for one.
        seconds: u64,
    },
    /// The task could not be started, which says nothing about the back end.
    Untried(String),
}

impl Fault {
    pub(super) fn untried(cause: impl ToString) -> Self {
        Self::Untried(cause.to_string())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Wrong(_, cause) | Self::Broken(cause) | Self::Untried(cause) => {
                formatter.write_str(cause.trim_end_matches('.'))
            }
            Self::Hung { seconds } => write!(formatter, "it gave no answer in {seconds} s"),
        }
    }
}

/// A task, with all that another process needs for it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    backend: String,
    is_named: bool,
    threads: Option<usize>,
    has_eight_bits: bool,
    task: Task,
}

impl Job {
    pub fn new(backend: Backend, options: &Options, task: Task) -> Self {
        let (is_named, threads) = (options.backend == backend, options.threads);
        let has_eight_bits = options.key_value_bits == KeyValueBits::Eight;
        Self { backend: backend.name().into(), is_named, threads, has_eight_bits, task }
    }

    pub fn run(&self) -> Result<Findings, Fault> {
        let backend = self.backend.parse().map_err(Fault::untried)?;
        let asked = if self.is_named { backend } else { Backend::Auto };
        let bits = if self.has_eight_bits { KeyValueBits::Eight } else { KeyValueBits::Sixteen };
        let options = Options {
            backend: asked,
            threads: self.threads,
            key_value_bits: bits,
            ..Options::default()
        };
        let open = move || device::find(backend, &options).map_err(|error| error.cause());
        let outcome = caught(|| match &self.task {
            Task::Describe => {
                let facts = hardware::facts(open().map_err(Fault::Broken)?, self.is_named);
                Ok(Findings { facts, speeds: None })
            }
            Task::Conform(name) => {
                let known = BEHAVIOURS.iter().find(|known| known.0 == name);
                let (_, behaviour) = known.ok_or(Fault::untried("there is no such check"))?;
                let open = move || open().unwrap_or_else(|cause| panic!("{cause}"));
                behaviour(&Subject::of(open, QUANTIZED_TOLERANCE));
                Ok(Findings::default())
            }
            Task::Vet { checks, probe } => vet(backend, open, (checks, bits), *probe),
        });
        outcome.map_err(Fault::Broken)?
    }
}

fn vet(
    backend: Backend,
    mut open: impl FnMut() -> Result<Box<dyn Device>, String>,
    (checks, bits): (&[Check], KeyValueBits),
    probe: Option<Probe>,
) -> Result<Findings, Fault> {
    // CUDA's devices share a context while one of them lasts, and making it is slow.
    let _context = (backend == Backend::Cuda).then(&mut open);
    Check::run_all(checks, bits, &mut open).map_err(|failure| match failure {
        Failure::Wrong(check, cause) => Fault::Wrong(check, cause),
        Failure::Broken(cause) => Fault::Broken(cause),
        Failure::Unprepared(cause) => Fault::Untried(cause),
    })?;
    let measure = |probe: Probe| probe.measure(open()?).map_err(|error| error.cause());
    let speeds = probe.map(measure).transpose().map_err(Fault::Broken)?;
    Ok(Findings { speeds, ..Findings::default() })
}
