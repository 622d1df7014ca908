//! Launches what crosses the bus for the CPU's share, and the pacing of that bus.

use std::sync::Arc;
use std::time::Duration;

use spillway_ops::{Result, Rows};
use spillway_scheduler::CpuWave;

use super::Launcher;
use super::bindings::{Input, Pace, Quantize};
use super::code::{Code, Kernel};
use super::product::Jobs;
use crate::driver::{Card, Launch, Launches, Pinned, Stream};

impl Launcher {
    /// Sends the layer's input to the CPU, once.
    pub fn send_input(&mut self, x: Rows) {
        let input = Quantize::new(Jobs::dense(x.count), Input::new(self.rows(x), x.width), 0);
        if let Some(arguments) = self.share.as_mut().and_then(|share| share.send(input)) {
            self.launch(Kernel::TO_CPU, [x.count, 1, 1], &arguments);
        }
    }

    /// Has the CPU compute a wave, and gives the time that it took.
    pub fn share_wave(&mut self, wave: &CpuWave) -> Result<Duration> {
        self.queue.check()?;
        let [_, _, outputs, ..] = self.expert_buffers(&self.shapes[wave.layer], wave.x.count);
        let share = self.share.as_mut().expect("without one the CPU has no share");
        let (arguments, rows, time) = share.run(&self.queue.stream, wave, outputs)?;
        // By itself, so that the next layer's graph is the same with it and without.
        self.launch(Kernel::FROM_CPU, [rows, 1, 1], &arguments);
        self.queue.submit();
        Ok(time)
    }
}

/// Makes copies take as long as on a slower bus. The card keeps the time, so no core has to.
pub struct Pacer {
    bytes_per_second: u64,
    launch: Launch,
    launches: Launches,
    deadline: Pinned,
}

impl Pacer {
    pub fn new(card: &Arc<Card>, code: &Code, bytes_per_second: u64) -> Result<Self> {
        let launch = Launch { blocks: [1; 3], ..code.general(Kernel::PACE) };
        let (launches, deadline) = (Launches::default(), Pinned::new(card, 2)?);
        Ok(Self { bytes_per_second, launch, launches, deadline })
    }

    /// `copy` queues so many bytes on `stream`.
    pub fn pace(
        &mut self,
        stream: &Stream,
        bytes: usize,
        copy: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.start(stream, (bytes as u64 * 1_000_000_000).div_ceil(self.bytes_per_second))?;
        copy()?;
        self.start(stream, 0)
    }

    fn start(&mut self, stream: &Stream, nanoseconds: u64) -> Result<()> {
        self.launches.clear();
        self.launches.push(self.launch, &Pace { deadline: self.deadline.at(0), nanoseconds });
        self.launches.start(stream)
    }
}
