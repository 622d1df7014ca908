//! Comparing a file with the hub's checksum for it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};
use spillway_store::pages;

use crate::folders::size_of_file;
use crate::listing::RemoteFile;
use crate::{Error, Progress};

const BUFFER_BYTES: usize = 1 << 20;
/// The most page cache that reading holds.
const HELD_BYTES: u64 = 16 << 20;

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether `path` has the size of `remote`, and its checksum if the hub gives one.
pub(crate) fn matches(
    path: &Path,
    remote: &RemoteFile,
    progress: &mut dyn FnMut(Progress),
) -> Result<bool, Error> {
    let total_bytes = remote.size_bytes;
    if size_of_file(path) != Some(total_bytes) {
        return Ok(false);
    }
    let Some(listed) = remote.checksum() else { return Ok(true) };
    let report = &mut |done_bytes| {
        progress(Progress::Verifying { file: &remote.path, done_bytes, total_bytes });
    };
    let found = if listed.len() == 2 * Sha256::output_size() {
        digest(Sha256::new(), path, report)
    } else {
        // A small file is known by Git's name for it.
        digest(Sha1::new_with_prefix(format!("blob {total_bytes}\0")), path, report)
    };
    Ok(found.map_err(Error::at(path))?.eq_ignore_ascii_case(listed))
}

fn digest(mut hasher: impl Digest, path: &Path, report: &mut dyn FnMut(u64)) -> io::Result<String> {
    let (mut file, mut buffer, mut done_bytes) = (File::open(path)?, vec![0; BUFFER_BYTES], 0);
    pages::avoid_cache(&file);
    loop {
        let count = file.read(&mut buffer)?;
        hasher.update(&buffer[..count]);
        done_bytes += count as u64;
        if count == 0 || done_bytes % HELD_BYTES < count as u64 {
            pages::drop_clean_before(&file, done_bytes);
            report(done_bytes);
        }
        if count == 0 {
            pages::drop_clean(&file);
            return Ok(hex(&hasher.finalize()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_file_is_checked_as_git_hash_object_names_it() {
        let (file, mut remote) =
            (tempfile::NamedTempFile::new().unwrap(), RemoteFile::unchecked("a", 6));
        remote.oid = "ce013625030ba8dba906f756967f9e9ca394464a".into();
        for (text, is_same) in [("hello\n", true), ("hellp\n", false)] {
            std::fs::write(&file, text).unwrap();
            assert_eq!(matches(file.path(), &remote, &mut |_| {}).unwrap(), is_same);
        }
    }
}
