//! Keeps the GPU's clock up while a decoded token waits for the disk.
//!
//! A GPU that is idle most of the time lowers its clock, and the work between two waits then takes
//! longer. Pulses of useless work prevent that, but the real work may have to queue behind them, and
//! some GPUs do not slow down. So that work is timed with pulses and without, and the faster way is kept.

use std::time::{Duration, Instant};

use crate::platform;
use crate::shaders::Shader;
use crate::stream::{Serial, Stream};

/// About a tenth of a millisecond, and so a small part of a read.
const PULSE_TURNS: u32 = 4096;

/// Layers in a round: some tenths of a second, so that the clock has time to follow.
const ROUND_LAYERS: u32 = 256;
/// The first two rounds of so many are a trial of each way.
const CYCLE_ROUNDS: u32 = 16;

/// Which way is faster, from the time that layers take between two waits.
#[derive(Default)]
struct Trial {
    /// So far in this cycle.
    layers: u32,
    with_pulses: Duration,
    without: Duration,
}

impl Trial {
    fn pulses(&self) -> bool {
        match self.layers / ROUND_LAYERS {
            0 => true,
            1 => false,
            _ => self.with_pulses < self.without,
        }
    }

    fn add_layer(&mut self, time: Duration) {
        match self.layers / ROUND_LAYERS {
            0 => self.with_pulses += time,
            1 => self.without += time,
            _ => {}
        }
        self.layers += 1;
        if self.layers == CYCLE_ROUNDS * ROUND_LAYERS {
            *self = Self::default();
        }
    }
}

#[derive(Default)]
pub struct Clock {
    trial: Trial,
    /// As of the start of the cycle.
    on_battery: Option<bool>,
    /// The pulse that is queued behind the one that the host waits for.
    queued: Serial,
    /// Half of the last wait for a pulse: how late, on average, the end of a read is noticed.
    lateness: Duration,
    /// The layer whose read ended last, and when.
    landed: Option<(usize, Instant)>,
    /// All the time spent in pulses, which is time spent waiting for the disk.
    pub waited: Duration,
}

impl Clock {
    pub fn wants_pulses(&mut self) -> bool {
        self.trial.pulses() && !*self.on_battery.get_or_insert_with(platform::on_battery)
    }

    /// Queues a pulse, and waits for the one before it.
    pub fn pulse(&mut self, stream: &mut Stream) {
        let start = Instant::now();
        stream.dispatch(Shader::Pulse, None, &PULSE_TURNS, [1, 1, 1]);
        let earlier = std::mem::replace(&mut self.queued, stream.submit());
        stream.wait(earlier);
        let time = start.elapsed();
        (self.lateness, self.waited) = (time / 2, self.waited + time);
    }

    /// Says that a read for a decoded token has ended.
    pub fn note_read(&mut self, layer: usize) {
        self.landed = Some((layer, Instant::now() - std::mem::take(&mut self.lateness)));
    }

    /// Says that the host knows a layer's picks.
    pub fn note_picks(&mut self, layer: usize) {
        if let Some((_, since)) = self.landed.take().filter(|&(before, _)| before + 1 == layer) {
            self.trial.add_layer(since.elapsed());
            self.on_battery.take_if(|_| self.trial.layers == 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rounds of one cycle that have pulses, if a layer takes so many microseconds with and without.
    fn rounds_with_pulses(trial: &mut Trial, with: u64, without: u64) -> u32 {
        let layers = (0..CYCLE_ROUNDS * ROUND_LAYERS).filter(|_| {
            let pulses = trial.pulses();
            trial.add_layer(Duration::from_micros(if pulses { with } else { without }));
            pulses
        });
        layers.count() as u32 / ROUND_LAYERS
    }

    #[test]
    fn the_faster_way_is_kept_and_the_other_still_tried() {
        let mut trial = Trial::default();
        assert_eq!(rounds_with_pulses(&mut trial, 300, 900), CYCLE_ROUNDS - 1);
        assert_eq!(rounds_with_pulses(&mut trial, 300, 250), 1);
        assert_eq!(rounds_with_pulses(&mut trial, 300, 310), CYCLE_ROUNDS - 1);
    }

    #[test]
    fn there_are_no_pulses_on_battery() {
        let wants =
            |on_battery| Clock { on_battery: Some(on_battery), ..Clock::default() }.wants_pulses();
        assert_eq!([wants(false), wants(true)], [true, false]);
    }
}
