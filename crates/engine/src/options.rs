use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::{CpuShare, Error, ErrorKind, KeyValueBits, Size};

/// A draft head is trained to guess one token, and its later guesses are worse.
pub(crate) const MOST_HEAD_DRAFTS: usize = 4;

/// How to run a model. Start from the default, which chooses everything, and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The whole footprint, resident memory plus page cache, whatever else the machine is doing.
    pub memory: Option<Size>,
    /// Without `memory`, the footprint is at most this, and the expert cache shrinks while other
    /// programs need the room. By default, 60% of what is free.
    pub memory_limit: Option<Size>,
    /// Without `memory`, a [`crate::Service`] or a [resting](crate::Session::rest_during) session
    /// gives its expert cache back after so long without a request. By default, never.
    pub idle_release: Option<Duration>,
    /// The same for a discrete GPU, driver included. By default, 90% of what is free on it.
    pub gpu_memory: Option<Size>,
    /// The most tokens in a prompt and its answer. By default, as many as fit in half of the memory
    /// that the dense weights leave.
    pub context: Option<usize>,
    /// An automatic context is at least so long, or else the plan is refused.
    pub least_context: usize,
    /// The same model on other disks, from which experts are read too. Each is compared first.
    pub copies: Vec<PathBuf>,
    /// Compute threads, at most 256. By default, one for each core that the process may use.
    pub threads: Option<usize>,
    /// Where the arithmetic runs.
    pub backend: Backend,
    /// How many of a CUDA card's misses those threads compute. The logits are the same with any.
    pub cpu_share: CpuShare,
    /// For benchmarks: experts go to a CUDA card no faster than this, which is at least 100 MB.
    pub bus_bytes_per_second: Option<u64>,
    /// Where [`Backend::Auto`] keeps what it has found out, for later processes. By default that is
    /// the folder of `state`. With neither, each process checks a GPU anew.
    pub evidence_folder: Option<PathBuf>,
    /// Eight halve their memory, and change the logits a little.
    pub key_value_bits: KeyValueBits,
    /// How many answers a [`crate::Service`] decodes in one batch, at most 16. By default, one.
    pub parallel: Option<usize>,
    /// They are made only while one answer is being decoded.
    pub drafts: Drafts,
    /// Plans the memory that schemas and tools need. Without it, prompts that have them are refused.
    pub constraints: bool,
    /// The caller's own memory, which the budget is to cover too.
    pub reserved_bytes: u64,
    /// More of that, for the files of images. It is planned only if the model reads them.
    pub image_file_bytes: u64,
    /// Where checkpoints outlive the process. By default, nothing is written.
    pub state: Option<StateOptions>,
}

/// A folder of checkpoints, which several models and processes may share.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StateOptions {
    /// It is made when the first checkpoint is saved.
    pub folder: PathBuf,
    /// The most that it holds. The checkpoints that were used longest ago go first.
    pub quota_bytes: u64,
    /// The most that is written in a day, for the sake of the disk's life.
    pub daily_limit_bytes: u64,
}

impl StateOptions {
    /// With a quota of 10 GB, and 50 GB a day.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            quota_bytes: 10_000_000_000,
            daily_limit_bytes: 50_000_000_000,
        }
    }
}

/// How many tokens are guessed ahead. The output is the same with any number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drafts {
    /// As many as measure fastest, which may be none: from the context, or from a draft head.
    #[default]
    Auto,
    /// So many from the model's draft head, at most four. With zero there are no drafts of any kind,
    /// and the head is not even loaded.
    Fixed(usize),
    /// For tests, which must not depend on timing: up to so many from the context, after any match.
    #[doc(hidden)]
    Context(usize),
}

impl FromStr for Drafts {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match (text, text.parse()) {
            ("auto", _) => Ok(Self::Auto),
            ("off", _) => Ok(Self::Fixed(0)),
            (_, Ok(drafts @ ..=MOST_HEAD_DRAFTS)) => Ok(Self::Fixed(drafts)),
            _ => Err(Error::new(
                ErrorKind::Request,
                format!("use auto, off, or a number up to {MOST_HEAD_DRAFTS}."),
            )),
        }
    }
}

/// Where the arithmetic runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// CUDA, or else a hardware GPU through wgpu, if it can load the model, passes a self-test and
    /// is predicted to be faster than the CPU. [`crate::Choice`] gives the reasons.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// The best adapter that wgpu finds, even a software one.
    Gpu,
    /// The first NVIDIA card that `CUDA_VISIBLE_DEVICES` leaves.
    Cuda,
}

impl Backend {
    /// What it is parsed from.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
            Self::Cuda => "cuda",
        }
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu),
            "cuda" => Ok(Self::Cuda),
            _ => {
                let message = "there is no such back end. Use auto, cpu, gpu or cuda.";
                Err(Error::new(ErrorKind::Request, message))
            }
        }
    }
}
