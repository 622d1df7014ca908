//! Short measurements of a back end, of memory and of a disk, with the code that a model would run.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use spillway_formats::{Encoding, Extent, FileId, Matrix};
use spillway_ops::{Device, Manifest, MatrixId, Operation, Rows, Shares};
use spillway_store::{ExpertId, Files, Layout, PARTS, Region, Store, pages};

use crate::{Error, ErrorKind, Model, Options, Result, device};

/// Far more than a processor's caches, and less than any real model's dense weights.
pub const WEIGHT_BYTES: u64 = 192 << 20;
/// A matrix of a typical layer, and the tokens that share one in a prompt.
const WIDTH: usize = 2048;
const PROMPT_TOKENS: usize = 128;
/// What each of the three measurements takes.
const TIME: Duration = Duration::from_millis(300);
/// A measurement starts with one matrix of so many rows, and grows only while a round is shorter
/// than this. An adapter in software would take minutes for all of it.
const FEWEST_ROWS: usize = 128;
const LONG_ROUND: Duration = Duration::from_millis(40);

/// The reads that a layer's misses make at once, and the size of each.
const MISSES: usize = 4;
const PART_BYTES: usize = 576 << 10;
/// 113 MB in all.
const TRIAL_EXPERTS: usize = 64;

/// How fast a back end multiplies by matrices.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speeds {
    /// For one token, which is bound by memory.
    pub weight_bytes_per_second: f64,
    /// For many, which is bound by arithmetic.
    pub multiply_adds_per_second: f64,
    /// What is free on the device, if it has memory of its own.
    pub card_bytes: Option<u64>,
}

/// What has been measured so far. Models that are compared share it, so that noise does not rank them.
pub struct Timings {
    pub(crate) disk_bytes_per_second: f64,
    /// By back end and encoding.
    known: Vec<((&'static str, Encoding), Timing)>,
}

/// The bytes a second of fresh memory, and the speeds of products.
type Timing = (f64, Speeds);

impl Timings {
    /// With only the disk known.
    pub fn new(disk_bytes_per_second: f64) -> Self {
        Self { disk_bytes_per_second, known: Vec::new() }
    }

    pub(crate) fn get_or_measure(
        &mut self,
        key: (&'static str, Encoding),
        measure: impl FnOnce() -> Result<Timing>,
    ) -> Result<Timing> {
        match self.known.iter().find(|(known, _)| *known == key) {
            Some(&(_, timing)) => Ok(timing),
            None => measure().inspect(|&timing| self.known.push((key, timing))),
        }
    }
}

fn unwritable(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let message = format!("cannot write a trial file in {folder:?}: {cause}. Make room there.");
        Error::new(ErrorKind::Io, message)
    }
}

impl Speeds {
    /// Times products with about `bytes` of matrices. They hold zeros, which take as long as any.
    pub fn measure(device: Box<dyn Device>, encoding: Encoding, bytes: u64) -> Result<Self> {
        Self::of_round(device, encoding, bytes, |rounds| rounds / 2)
    }

    /// The same from the fastest round. A figure that is kept should owe little to other programs.
    pub(crate) fn measure_best(
        device: Box<dyn Device>,
        encoding: Encoding,
        bytes: u64,
    ) -> Result<Self> {
        Self::of_round(device, encoding, bytes, |_| 0)
    }

    /// `rank` says which of so many rounds counts, from the fastest on.
    fn of_round(
        device: Box<dyn Device>,
        encoding: Encoding,
        bytes: u64,
        rank: fn(usize) -> usize,
    ) -> Result<Self> {
        let matrix_of = |rows: usize| Matrix::new(rows, WIDTH, encoding);
        let small = matrix_of(FEWEST_ROWS);
        let matrix =
            matrix_of((bytes as usize / small.bytes() * FEWEST_ROWS).clamp(FEWEST_ROWS, WIDTH));
        let count = (bytes as usize / matrix.bytes()).max(1);
        let matrices = [vec![small], vec![matrix; count]].concat();
        let manifest = Manifest { matrices, ..Manifest::default() };
        let zeros = tempfile::NamedTempFile::new()
            .and_then(|file| {
                file.as_file().set_len(matrix.bytes() as u64).map(|()| file.into_temp_path())
            })
            .map_err(unwritable(&std::env::temp_dir()))?;
        let (costs, floats) = (device.costs(&manifest)?, PROMPT_TOKENS * WIDTH);
        let (slots, scratch_floats) = (costs.minimum_slots, 2 * floats);
        let shares = Shares { tokens: PROMPT_TOKENS, scratch_floats, slots, ..Shares::default() };
        let files = Arc::new(Files::open(&[zeros.to_path_buf()])?);
        let mut backend = device.load(&manifest, files, shares, &mut |_| {})?;
        backend.reserve(shares)?;
        let rows = |start: usize, count: usize| Rows { start, count, width: WIDTH };
        backend.write(rows(0, PROMPT_TOKENS), &vec![1.0; floats]);
        let mut rows_per_second = |tokens: usize, count: usize| -> Result<f64> {
            let matrix_rows = |id: usize| manifest.matrices[id].rows;
            let mut round = |ids: &Range<usize>| -> Result<()> {
                backend.run(Operation::BeginPass { tokens })?;
                for id in ids.clone() {
                    let out = Rows { width: matrix_rows(id), ..rows(floats, tokens) };
                    let (x, matrix) = (rows(0, tokens), MatrixId(id));
                    backend.run(Operation::Project { out, x, matrix })?;
                }
                backend.run(Operation::EndPass)?;
                Ok(backend.read(Rows { start: floats, count: 1, width: 1 }, &mut [0.0])?)
            };
            let rate = |ids: Range<usize>, seconds: f64| {
                ids.map(matrix_rows).sum::<usize>() as f64 / seconds
            };
            for ids in [0..1, 1..2, 1..1 + count.min(8)] {
                if let Some(seconds) = long_seconds(|| round(&ids))? {
                    return Ok(rate(ids, seconds));
                }
            }
            let all = 1..1 + count;
            let times = sorted_times(|| round(&all))?;
            Ok(rate(all, times[rank(times.len())].as_secs_f64()))
        };
        let row_bytes = matrix.bytes() as f64 / matrix.rows as f64;
        Ok(Self {
            weight_bytes_per_second: rows_per_second(1, count)? * row_bytes,
            multiply_adds_per_second: rows_per_second(PROMPT_TOKENS, count.min(8))? * floats as f64,
            card_bytes: costs.card_bytes,
        })
    }
}

/// The best of three rounds, if all are long. One may be so by chance, or by compiling a kernel.
fn long_seconds(mut round: impl FnMut() -> Result<()>) -> Result<Option<f64>> {
    let mut best = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        round()?;
        best = best.min(start.elapsed());
        if best < LONG_ROUND {
            return Ok(None);
        }
    }
    Ok(Some(best.as_secs_f64()))
}

/// Those of some rounds, after one that warms everything up.
fn sorted_times(mut round: impl FnMut() -> Result<()>) -> Result<Vec<Duration>> {
    round()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < TIME && times.len() < 100 {
        let start = Instant::now();
        round()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times)
}

/// The bytes a second at which the system gives the threads new memory, from about `bytes` of it.
/// In a virtual machine that hands its free pages back to its host, that can be slower than the
/// disk. Pages that were freed a moment ago hide it, so this comes before the other measurements.
pub fn fresh_memory(options: &Options, bytes: u64) -> Result<f64> {
    const PAGE_BYTES: usize = 4096;
    let threads = device::threads(options)?;
    let share = (bytes as usize / threads).max(1).next_multiple_of(Region::GRAIN);
    let (mut region, start) = (Region::new(threads * share)?, Instant::now());
    std::thread::scope(|scope| {
        region.chunks_mut(share).try_for_each(|part| {
            let touch = || part.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 1);
            std::thread::Builder::new().spawn_scoped(scope, touch).map(drop)
        })
    })
    .map_err(spillway_store::Error::Thread)?;
    Ok(region.len() as f64 / start.elapsed().as_secs_f64())
}

/// The bytes a second at which a model's experts are read.
pub fn model_disk(model: &Model) -> Result<f64> {
    let manifest = model.network().manifest();
    let counts: Vec<_> = manifest.mixtures.iter().map(|layer| layer.experts.len()).collect();
    read_speed(Files::new(model.files().clone())?, manifest.layout(), &counts)
}

/// The same for the disk of `folder`, from a file that is written there and removed.
pub fn folder_disk(folder: &Path) -> Result<f64> {
    let write = || {
        let mut file = tempfile::Builder::new().prefix(".spillway-trial-").tempfile_in(folder)?;
        pages::avoid_cache(file.as_file());
        // Bytes that a disk cannot compress.
        let (mut noise, mut expert) =
            (blake3::Hasher::new().finalize_xof(), vec![0; 3 * PART_BYTES]);
        for number in 1..=TRIAL_EXPERTS {
            noise.fill(&mut expert);
            file.write_all(&expert)?;
            if number % 8 == 0 {
                pages::sync_and_drop(file.as_file())?;
            }
        }
        Ok(file.into_temp_path())
    };
    let file = write().map_err(unwritable(folder))?;
    let expert = |number: usize| -> [Extent; PARTS] {
        std::array::from_fn(|part| Extent {
            file: FileId(0),
            offset: ((part / 3 * TRIAL_EXPERTS + number) * PART_BYTES) as u64,
            bytes: if part % 3 == 0 { PART_BYTES } else { 0 },
        })
    };
    let layout = Layout::new([(0..TRIAL_EXPERTS).map(expert)]);
    read_speed(Files::open(&[file.to_path_buf()])?, layout, &[TRIAL_EXPERTS])
}

/// Reads a few experts at a time, layer after layer, as decoding would.
fn read_speed(files: Files, layout: Layout, experts: &[usize]) -> Result<f64> {
    let files = Arc::new(files);
    let mut store = Store::new(&files, layout, MISSES, MISSES)?;
    store.resize(MISSES)?;
    store.commit(0, MISSES, &mut |bytes| bytes.fill(0));
    let stride = |layer: usize| experts[layer].div_ceil(MISSES);
    let firsts = 0..(0..experts.len()).map(stride).min().unwrap_or(0);
    let rounds = firsts.flat_map(|first| (0..experts.len()).map(move |layer| (layer, first)));
    let start = Instant::now();
    for (layer, first) in rounds.take_while(|_| start.elapsed() < 2 * TIME) {
        let spread = (first..experts[layer]).step_by(stride(layer));
        let picks: Vec<_> = spread.map(|expert| expert as ExpertId).collect();
        store.request(layer, &picks, picks.len());
        while store.wait()?.is_some() {}
    }
    Ok(files.bytes_read() as f64 / start.elapsed().as_secs_f64())
}
