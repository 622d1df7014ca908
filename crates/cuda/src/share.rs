//! The CPU's share of a layer's misses. The card sends its rounded input to the host's memory, the
//! twin computes there, and a kernel fetches the outputs to their picks' rows.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use spillway_ops::{CpuShare, Error, Manifest, Remedy, Result, Shares};
use spillway_scheduler::CpuWave;
use spillway_store::{Files, Lease};
use spillway_twin::{Processor, Twin};

use crate::driver::{Address, Card, Pinned, Stream};
use crate::kernels::bindings::{FromCpu, Quantize, ToCpu};
use crate::kernels::product::quantized_bytes;

/// In a longer chunk, few experts have few enough picks for the CPU.
const MOST_TOKENS: usize = 4096;
/// About what eight threads compute of a layer while a slow bus copies the rest.
pub const MOST_PICKS: usize = 2048;
/// Looks at the stamps between two questions to the driver.
const SPINS: usize = 1024;

pub struct Share {
    pub twin: Twin,
    wanted: CpuShare,
    /// A row and a stamp for each token, then a row and a number for each pick.
    inputs: Pinned,
    stamps: Pinned,
    outputs: Pinned,
    picks: Pinned,
    /// The present layer's place in its pass, whether its input has been sent, and its picks so far.
    stamp: u32,
    is_sent: bool,
    taken: usize,
}

/// The most floats in a row.
fn width(manifest: &Manifest) -> usize {
    Twin::mixtures(manifest).map(|mixture| mixture.experts[0].gate.columns).fold(0, usize::max)
}

impl Share {
    /// Of the host's memory.
    pub fn bytes(processor: Processor, manifest: &Manifest) -> usize {
        let width = width(manifest);
        let pinned = MOST_TOKENS * (quantized_bytes(width) + 4) + MOST_PICKS * 4 * (width + 1);
        pinned + processor.bytes(manifest, MOST_PICKS)
    }

    pub fn new(
        card: &Arc<Card>,
        (processor, wanted): (Processor, CpuShare),
        (manifest, files): (&Manifest, &Files),
        ceiling: Shares,
    ) -> Result<Self> {
        let (width, tokens) = (width(manifest), ceiling.tokens.min(MOST_TOKENS));
        Ok(Self {
            twin: Twin::new(processor, manifest, files, MOST_PICKS)?,
            wanted,
            inputs: Pinned::new(card, tokens * quantized_bytes(width) / 4)?,
            stamps: Pinned::new(card, tokens)?,
            outputs: Pinned::new(card, MOST_PICKS * width)?,
            picks: Pinned::new(card, MOST_PICKS)?,
            stamp: 0,
            is_sent: false,
            taken: 0,
        })
    }

    pub fn of(&self, layer: usize, tokens: usize) -> CpuShare {
        if self.twin.has(layer) && tokens <= MOST_TOKENS { self.wanted } else { CpuShare::None }
    }

    /// The card must be idle. Stamps start anew, so that every token's launches are the same.
    pub fn begin_pass(&mut self) {
        self.stamp = 0;
        // Those in use are the first ones.
        let stamped = self.stamps.shared().iter().take_while(|stamp| stamp.load(Relaxed) != 0);
        stamped.for_each(|stamp| stamp.store(0, Relaxed));
    }

    pub fn begin_layer(&mut self) {
        (self.stamp, self.is_sent, self.taken) = (self.stamp + 1, false, 0);
    }

    /// What sends the layer's input, unless that has been done.
    pub fn send(&mut self, input: Quantize) -> Option<ToCpu> {
        let (input, stamps) = (Quantize { out: self.inputs.at(0), ..input }, self.stamps.at(0));
        let was_sent = std::mem::replace(&mut self.is_sent, true);
        (!was_sent).then_some(ToCpu { input, stamps, stamp: self.stamp.into() })
    }

    /// Waits for the input from the `work` that has been started, and computes a wave. Gives what
    /// fetches its rows to `outputs`, their number, and the time of the arithmetic.
    pub fn run(
        &mut self,
        work: &Stream,
        wave @ &CpuWave { layer, x, experts, .. }: &CpuWave,
        outputs: Address,
    ) -> Result<(FromCpu, usize, Duration)> {
        // The input follows the earlier layers' fetches, so their rows are free then.
        self.await_input(work, x.count)?;
        let (start, first) = (Instant::now(), self.taken);
        let picks: &mut [u32] = cast_slice_mut(self.picks.bytes());
        for own in experts.iter().map(|lease| wave.picks(lease)) {
            picks[self.taken..][..own.len()].copy_from_slice(own);
            self.taken += own.len();
        }
        let rows: &mut [f32] = cast_slice_mut(self.outputs.bytes());
        self.twin.run(
            layer,
            (experts, |lease: &Lease| wave.picks(lease).len()),
            &picks[first..self.taken],
            cast_slice(self.inputs.bytes()),
            &mut rows[first * x.width..self.taken * x.width],
        );
        let (rows, picks) = (self.outputs.at(first * x.width), self.picks.at(first));
        let fetch = FromCpu { rows, picks, outputs, pairs: x.width as u64 / 2 };
        Ok((fetch, self.taken - first, start.elapsed()))
    }

    fn await_input(&self, work: &Stream, tokens: usize) -> Result<()> {
        let stamps = &self.stamps.shared()[..tokens];
        let has_come = || {
            (0..SPINS).any(|_| {
                std::hint::spin_loop();
                stamps.iter().rev().all(|stamp| stamp.load(Acquire) == self.stamp)
            })
        };
        while !has_come() {
            if work.is_idle()? && !has_come() {
                let remedies = [Remedy::Advice("start again"), Remedy::Backend("cpu")];
                return Err(Error::device("the GPU lost a layer's input.", remedies));
            }
        }
        Ok(())
    }
}
