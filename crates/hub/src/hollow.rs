//! Files of weights that have their real sizes and headers, and holes for the rest.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use spillway_formats::Reach;
use spillway_store::pages;

use crate::download::Download;
use crate::{Error, Progress};

/// It holds most headers that have no vocabulary, and what comes before one.
const FIRST_BYTES: u64 = 32 << 10;
/// What is compared at each end of a vocabulary.
const SAMPLE_BYTES: usize = 512;
/// The descriptions of a large model's tensors, which follow the vocabulary.
const LAST_BYTES: u64 = 256 << 10;

/// The first vocabulary that was fetched. A repository's dozens of quantizations each repeat its ten
/// megabytes or more, and it is copied into those that agree with it at both ends.
pub(crate) type Vocabulary = OnceLock<Vec<u8>>;

/// Makes the file, with nothing in it yet.
pub(crate) fn create(path: &Path, size_bytes: u64) -> Result<(), Error> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder
        .and_then(|()| pages::set_hollow_length(&File::create(path)?, size_bytes))
        .map_err(Error::at(path))
}

/// A GGUF does not say how long its header is, so more is fetched until a reader ends within it.
pub(crate) fn fetch_header(
    download: &Download,
    vocabulary: &Vocabulary,
    progress: &mut dyn FnMut(Progress),
) -> Result<(), Error> {
    let (path, size_bytes) = (&download.part.path, download.remote.size_bytes);
    let mut end = FIRST_BYTES.min(size_bytes);
    download.fetch(end, progress)?;
    if let Some(known) = vocabulary.get() {
        end = copy_vocabulary(download, known, progress)?.unwrap_or(end);
    }
    let mut reach = Reach::of(path);
    while reach.bytes > end && end < size_bytes {
        end = (reach.bytes + FIRST_BYTES).max(end + end / 2).min(size_bytes);
        download.fetch(end, progress)?;
        reach = Reach::of(path);
    }
    let long = reach.vocabulary.filter(|range| range.end - range.start > FIRST_BYTES);
    if let Some(range) = long.filter(|_| vocabulary.get().is_none()) {
        let _ = vocabulary.set(read(path, range).map_err(Error::at(path))?);
    }
    // The loader judges some tensors by their values, and would misjudge one that came in part.
    let trim = |file: File| {
        file.set_len(if reach.bytes > 0 { reach.bytes.min(end) } else { end })?;
        pages::set_hollow_length(&file, size_bytes)
    };
    File::options().write(true).open(path).and_then(trim).map_err(Error::at(path))
}

/// Gives how many of the file's first bytes are there afterwards, or None if its vocabulary differs.
fn copy_vocabulary(
    download: &Download,
    known: &[u8],
    progress: &mut dyn FnMut(Progress),
) -> Result<Option<u64>, Error> {
    let (part, size_bytes) = (download.part, download.remote.size_bytes);
    let failed = Error::at(&part.path);
    let first = read(&part.path, 0..FIRST_BYTES.min(size_bytes)).map_err(&failed)?;
    let start = first.windows(SAMPLE_BYTES).position(|bytes| known.starts_with(bytes));
    let Some(start) =
        start.map(|start| start as u64).filter(|start| start + (known.len() as u64) < size_bytes)
    else {
        return Ok(None);
    };
    let (copied, sample) = known.split_at(known.len() - SAMPLE_BYTES);
    let mut writer = part.writer(start).map_err(&failed)?;
    writer.append(copied).and_then(|()| writer.save()).map_err(&failed)?;
    let last = start + copied.len() as u64..start + known.len() as u64;
    let end = (last.end + LAST_BYTES).min(size_bytes);
    download.fetch(end, progress)?;
    if read(&part.path, last).map_err(&failed)? == sample {
        return Ok(Some(end));
    }
    part.discard();
    create(&part.path, size_bytes)?;
    download.fetch(FIRST_BYTES, progress).map(|()| None)
}

fn read(path: &Path, range: Range<u64>) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, vec![0; (range.end - range.start) as usize]);
    file.seek(SeekFrom::Start(range.start))?;
    file.read_exact(&mut bytes).map(|()| bytes)
}
