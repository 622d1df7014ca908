//! A file that several connections fill, and the note of which of its bytes are there.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use spillway_store::pages;

use crate::folders::size_of_file;

/// The most page cache that a connection holds, and the most that it loses in a crash.
const SYNC_BYTES: u64 = 4 << 20;

pub(crate) struct Part {
    pub path: PathBuf,
    /// The bytes that have reached the disk: in order, and apart from each other.
    done: Mutex<Vec<Range<u64>>>,
}

impl Part {
    /// Takes up what an earlier run left, as far as the file bears its note out.
    pub fn new(path: PathBuf) -> Self {
        let note = fs::read(note_path(&path)).unwrap_or_default();
        let noted: Vec<(u64, u64)> = serde_json::from_slice(&note).unwrap_or_default();
        let (size_bytes, mut done) = (size_of_file(&path).unwrap_or(0), Vec::new());
        noted.into_iter().for_each(|(start, end)| add(&mut done, start..end.min(size_bytes)));
        Self { path, done: Mutex::new(done) }
    }

    fn done(&self) -> MutexGuard<'_, Vec<Range<u64>>> {
        self.done.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn done_bytes(&self) -> u64 {
        self.done().iter().map(|range| range.end - range.start).sum()
    }

    /// What is missing of `wanted`.
    pub fn gaps(&self, wanted: Range<u64>) -> Vec<Range<u64>> {
        let (mut gaps, mut start) = (Vec::new(), wanted.start);
        for done in self.done().iter() {
            gaps.push(start..done.start.min(wanted.end));
            start = start.max(done.end);
        }
        gaps.push(start..wanted.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    pub fn writer(&self, offset: u64) -> io::Result<Writer<'_>> {
        let mut file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
        pages::avoid_cache(&file);
        pages::prefer_holes(&file);
        file.seek(SeekFrom::Start(offset))?;
        Ok(Writer { part: self, file, unsaved: offset..offset })
    }

    /// Has the drive empty its own cache. Until now the checksum would have shown what a power cut took.
    pub fn seal(&self) -> io::Result<()> {
        File::options().write(true).open(&self.path)?.sync_all()
    }

    /// Removes the note and the file, whichever are there.
    pub fn discard(&self) {
        self.done().clear();
        let _ = fs::remove_file(note_path(&self.path));
        let _ = fs::remove_file(&self.path);
    }
}

fn note_path(part: &Path) -> PathBuf {
    part.with_added_extension("done")
}

fn add(ranges: &mut Vec<Range<u64>>, range: Range<u64>) {
    ranges.extend(Some(range).filter(|range| !range.is_empty()));
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
}

pub(crate) struct Writer<'a> {
    part: &'a Part,
    file: File,
    unsaved: Range<u64>,
}

impl Writer<'_> {
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.unsaved.end += bytes.len() as u64;
        if self.unsaved.end - self.unsaved.start >= SYNC_BYTES { self.save() } else { Ok(()) }
    }

    /// The note is written after the bytes, and replaces the last one in a single step.
    pub fn save(&mut self) -> io::Result<()> {
        if self.unsaved.is_empty() {
            return Ok(());
        }
        pages::sync_and_drop(&self.file)?;
        let mut done = self.part.done();
        add(&mut done, self.unsaved.clone());
        self.unsaved.start = self.unsaved.end;
        let noted: Vec<_> = done.iter().map(|range| (range.start, range.end)).collect();
        let (path, draft) =
            (note_path(&self.part.path), self.part.path.with_added_extension("draft"));
        fs::write(&draft, serde_json::to_vec(&noted)?)?;
        fs::rename(draft, path)
    }
}
