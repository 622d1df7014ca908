/// Why a back end could not load or run a model.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] spillway_store::Error),
    /// The device is missing, failed, or cannot run this model.
    #[error("{}", .0.cause)]
    Device(DeviceError),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn device(cause: impl Into<String>, remedies: impl Into<Vec<Remedy>>) -> Self {
        Self::Device(DeviceError { cause: cause.into(), remedies: remedies.into() })
    }
}

#[derive(Clone, Debug)]
pub struct DeviceError {
    /// A whole sentence.
    pub cause: String,
    /// The best comes first. The engine words them, since it knows how its caller chooses.
    pub remedies: Vec<Remedy>,
}

impl From<&str> for DeviceError {
    fn from(cause: &str) -> Self {
        Self { cause: cause.into(), remedies: Vec::new() }
    }
}

/// One way round a device's error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Something to do to the machine, in words that start with a verb.
    Advice(&'static str),
    /// The back end of this name.
    Backend(&'static str),
    LessMemory,
    LessCardMemory,
    /// A context of so many tokens.
    Context(usize),
}
