use std::str::FromStr;

use crate::{Error, ErrorKind, Size};

/// How to run a model. Start from the default, which chooses everything, and set what you need.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The whole footprint: resident memory plus page cache. By default, 60% of what is free.
    pub memory: Option<Size>,
    /// The same for a discrete GPU, driver included. By default, 90% of what is free on it.
    pub gpu_memory: Option<Size>,
    /// The most tokens in a prompt and its answer. By default, as many as fit in half of the memory
    /// that the dense weights leave.
    pub context: Option<usize>,
    /// Compute threads, at most 256. By default, one for each core that the process may use.
    pub threads: Option<usize>,
    /// Where the arithmetic runs.
    pub backend: Backend,
}

/// Where the arithmetic runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A hardware GPU on which the model fits, and otherwise the CPU.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// The best adapter that wgpu finds, even a software one.
    Gpu,
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let message = match text {
            "auto" => return Ok(Self::Auto),
            "cpu" => return Ok(Self::Cpu),
            "gpu" => return Ok(Self::Gpu),
            "cuda" => "this release has no CUDA back end. Use gpu, which runs on NVIDIA cards.",
            _ => "there is no such back end. Use auto, cpu or gpu.",
        };
        Err(Error::new(ErrorKind::Request, message))
    }
}
