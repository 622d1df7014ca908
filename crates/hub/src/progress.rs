use std::time::Duration;

/// What a download is doing. Nothing is reported for a model that is already on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress<'a> {
    /// Reading headers, to learn whether a model runs.
    Previewing,
    /// Something that the repository has is left out. `note` says what and why.
    PassingOver { note: &'a str },
    /// Another process is downloading into the same folder.
    Waiting,
    /// Reading `file`, for its checksum.
    Verifying { file: &'a str, done_bytes: u64, total_bytes: u64 },
    /// `file` has changed since it was downloaded, and is fetched again.
    Damaged { file: &'a str },
    /// The counts cover all the files that are missing, and include what was resumed.
    Downloading { file: &'a str, done_bytes: u64, total_bytes: u64 },
    /// A request failed, and is made again after this time.
    Pausing { time: Duration, cause: &'a str },
}
