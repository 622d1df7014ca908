mod blocks;
mod folders;
mod gguf;
mod mutations;
mod not_models;
mod published;
mod scales;
mod writers;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use spillway_formats::{Catalog, Result};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

#[track_caller]
fn assert_error<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(!message.chars().any(char::is_control) && message.ends_with('.'), "{message:?}");
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
}

/// The refusal must also come without allocating what the file claims.
#[track_caller]
fn assert_refused(path: &Path, words: &[&str]) {
    let mut result = None;
    let heap = allocation_counter::measure(|| result = Some(Catalog::open(path)));
    assert_error(result.unwrap(), words);
    assert!(heap.bytes_max < 1 << 20, "{} bytes of heap", heap.bytes_max);
}
