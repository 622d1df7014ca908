//! Route traces: which experts each token picked.
//!
//! All numbers are little-endian. The header is `SPILLWAY`, `ROUT`, then as `u32` the version, the
//! layers and the experts a layer, then as `u64` the mean bytes of a slot. Each record is one layer of
//! one pass: as `u32` the layer, the tokens and the picks a token, then the picks as `u16`. A layer
//! of a loop has a record for each round.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use crate::{Error, ExpertId, Layout, Result};

const MAGIC: &[u8; 12] = b"SPILLWAYROUT";
const VERSION: u32 = 1;

/// Layers times experts. The largest models have under a twentieth of this.
const MAXIMUM_EXPERTS: u64 = 1 << 20;

/// The turns of a pass that has a loop. No model has more.
const MAXIMUM_VISITS: usize = 1024;

pub(crate) struct Recorder {
    path: PathBuf,
    /// After a failed write, its error: the pass goes on, and `finish` reports it.
    writer: io::Result<BufWriter<File>>,
}

impl Recorder {
    pub fn create(path: &Path, layout: &Layout, slot_bytes: usize) -> Result<Self> {
        let create = || {
            // The path may be a slip of the hand, and the model's own is among the arguments.
            if path.metadata().is_ok_and(|existing| existing.len() > 0) && !is_trace(path) {
                return Err(io::Error::other("it would replace a file that is not a trace"));
            }
            let mut writer = BufWriter::new(File::create(path)?);
            writer.write_all(MAGIC)?;
            write_words(&mut writer, [VERSION as usize, layout.layers(), layout.layer_experts()])?;
            writer.write_all(&(slot_bytes as u64).to_le_bytes())?;
            Ok(writer)
        };
        let writer = create().map_err(|cause| Error::TraceWrite { path: path.into(), cause })?;
        Ok(Self { path: path.into(), writer: Ok(writer) })
    }

    pub fn record(&mut self, layer: usize, picks: &[ExpertId], per_token: usize) {
        let Ok(writer) = &mut self.writer else { return };
        let written = write_words(writer, [layer, picks.len() / per_token, per_token])
            .and_then(|()| picks.iter().try_for_each(|pick| writer.write_all(&pick.to_le_bytes())));
        if let Err(cause) = written {
            self.writer = Err(cause);
        }
    }

    pub fn finish(self) -> Result<()> {
        let flushed = self.writer.and_then(|mut writer| writer.flush());
        flushed.map_err(|cause| Error::TraceWrite { path: self.path, cause })
    }
}

fn is_trace(path: &Path) -> bool {
    File::open(path).and_then(|mut file| read_array(&mut file)).is_ok_and(|magic| &magic == MAGIC)
}

fn write_words(writer: &mut impl Write, words: [usize; 3]) -> io::Result<()> {
    words.iter().try_for_each(|&word| writer.write_all(&(word as u32).to_le_bytes()))
}

fn read_array<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

fn read_word(reader: &mut impl Read) -> io::Result<usize> {
    read_array(reader).map(|bytes| u32::from_le_bytes(bytes) as usize)
}

/// A recorded trace, as if every token had been decoded on its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    pub layers: usize,
    pub layer_experts: usize,
    pub experts_per_token: usize,
    pub slot_bytes: u64,
    /// The layers, as a pass comes to them.
    pub(crate) order: Vec<usize>,
    /// `[token][place in the order][rank]`.
    pub(crate) picks: Vec<ExpertId>,
}

impl Trace {
    /// Reads a trace. A pass that was stopped before its last layer is left out.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::Open { path: path.into(), cause })?;
        Self::parse(&mut BufReader::new(file)).map_err(|cause| {
            let reason = match cause.kind() {
                io::ErrorKind::UnexpectedEof => "it is cut short".into(),
                _ => cause.to_string(),
            };
            Error::TraceFormat { path: path.into(), reason }
        })
    }

    pub fn tokens(&self) -> usize {
        self.picks.len() / self.picks_per_token()
    }

    pub fn picks_per_token(&self) -> usize {
        self.order.len() * self.experts_per_token
    }

    /// Takes the records of a pass, unless it was stopped. The longest passes are the whole ones.
    fn add_pass(&mut self, pass: Vec<(usize, Vec<ExpertId>)>) {
        let order = Vec::from_iter(pass.iter().map(|record| record.0));
        if order.last() == Some(&(self.layers - 1)) && order.len() > self.order.len() {
            (self.order, self.picks) = (order.clone(), Vec::new());
        }
        let Some((_, first)) = pass.first().filter(|_| order == self.order) else { return };
        for start in (0..first.len()).step_by(self.experts_per_token) {
            let ranks = start..start + self.experts_per_token;
            self.picks.extend(pass.iter().flat_map(|record| &record.1[ranks.clone()]));
        }
    }

    fn parse(reader: &mut impl io::BufRead) -> io::Result<Self> {
        let check = |holds: bool, reason: &str| holds.then_some(()).ok_or(io::Error::other(reason));
        check(&read_array(reader)? == MAGIC, "it does not start like one")?;
        check(read_word(reader)? == VERSION as usize, "a newer release of Spillway wrote it")?;
        let (layers, layer_experts) = (read_word(reader)?, read_word(reader)?);
        let slot_bytes = u64::from_le_bytes(read_array(reader)?);
        let experts = layers as u64 * layer_experts as u64;
        let sensible =
            (1..=MAXIMUM_EXPERTS).contains(&experts) && (1..1 << 40).contains(&slot_bytes);
        check(sensible, "its header has impossible sizes")?;

        let (order, picks) = (Vec::new(), Vec::new());
        let mut trace =
            Self { layers, layer_experts, experts_per_token: 0, slot_bytes, order, picks };
        let mut pass: Vec<(usize, Vec<ExpertId>)> = Vec::new();
        while !reader.fill_buf()?.is_empty() {
            let (layer, tokens) = (read_word(reader)?, read_word(reader)?);
            let per_token = read_word(reader)?;
            if layer == 0 {
                trace.add_pass(std::mem::take(&mut pass));
            }
            let fits = (1..=layer_experts).contains(&per_token)
                && [0, per_token].contains(&trace.experts_per_token)
                && layer < layers
                && layer <= pass.last().map_or(0, |last| last.0 + 1)
                && pass.len() < layers.max(MAXIMUM_VISITS)
                && pass.first().is_none_or(|first| first.1.len() == tokens * per_token);
            check(fits, "its records do not fit together")?;
            trace.experts_per_token = per_token;
            // Grown as the picks arrive, so that a false count allocates nothing.
            let mut picks = Vec::new();
            for _ in 0..tokens * per_token {
                picks.push(ExpertId::from_le_bytes(read_array(reader)?));
            }
            let known = picks.iter().all(|&pick| usize::from(pick) < layer_experts);
            check(known, "it names an expert that the model lacks")?;
            pass.push((layer, picks));
        }
        trace.add_pass(pass);
        check(!trace.picks.is_empty(), "it holds no tokens")?;
        Ok(trace)
    }
}
