//! Keeps the GPU's clock up while a decoded token waits for the disk.
//!
//! A GPU that is idle most of the time lowers its clock, and the work between two waits then takes
//! longer. Pulses of useless work prevent that, but the real work may have to queue behind them, and
//! some GPUs do not slow down. So that work is timed with pulses and without, and the faster way is kept.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::driver::Serial;
use crate::kernels::bindings::pulse;
use crate::platform;
use crate::shaders::Shader;
use crate::stream::Stream;

/// About a tenth of a millisecond, and so a small part of a read.
const PULSE_TURNS: u32 = 4096;

/// In each cycle of so many seconds of decoding, each way is tried, and timed in its last second.
/// An H100 lowers its clock only after about two seconds of light work.
const CYCLE_SECONDS: f64 = 90.0;
const TRIAL_WITH: Range<f64> = 0.0..3.0;
const TRIAL_WITHOUT: Range<f64> = 3.0..7.0;

/// A geometric mean, so that one stall does not decide.
#[derive(Default)]
struct Mean {
    logarithms: f64,
    count: u32,
}

impl Mean {
    fn add(&mut self, time: Duration) {
        self.logarithms += time.as_secs_f64().ln();
        self.count += 1;
    }

    fn logarithm(&self) -> f64 {
        self.logarithms / f64::from(self.count)
    }
}

/// Which way is faster, from the time of the work between two waits.
#[derive(Default)]
struct Trial {
    /// So far in this cycle.
    seconds: f64,
    with: Mean,
    without: Mean,
}

impl Trial {
    fn pulses(&self) -> bool {
        if self.seconds < TRIAL_WITHOUT.end {
            TRIAL_WITH.contains(&self.seconds)
        } else {
            self.with.logarithm() < self.without.logarithm()
        }
    }

    /// Adds a layer's `wait` for the disk and the `work` after it. Says whether that ends the cycle.
    fn add_layer(&mut self, wait: Duration, work: Duration) -> bool {
        for (trial, mean) in [(TRIAL_WITH, &mut self.with), (TRIAL_WITHOUT, &mut self.without)] {
            if (trial.end - 1.0..trial.end).contains(&self.seconds) {
                mean.add(work);
            }
        }
        self.seconds += (wait + work).as_secs_f64();
        let has_ended = self.seconds >= CYCLE_SECONDS;
        if has_ended {
            *self = Self::default();
        }
        has_ended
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
    /// The layer whose picks came last, and when; and when its last read ended.
    picked: Option<(usize, Instant)>,
    landed: Option<Instant>,
    waiting_since: Option<Instant>,
}

impl Clock {
    /// A decoded token waits for the disk. Says whether the time went in a pulse.
    pub fn pass_time(&mut self, stream: &mut Stream) -> bool {
        self.waiting_since.get_or_insert_with(Instant::now);
        self.wants_pulses().then(|| self.pulse(stream)).is_some()
    }

    fn wants_pulses(&mut self) -> bool {
        self.trial.pulses() && !*self.on_battery.get_or_insert_with(platform::on_battery)
    }

    /// Queues a pulse, and waits for the one before it.
    fn pulse(&mut self, stream: &mut Stream) {
        let start = Instant::now();
        stream.dispatch(
            Shader::Pulse,
            None,
            &pulse::Arguments { turns: PULSE_TURNS },
            [1, 1, 1],
            0,
        );
        let earlier = std::mem::replace(&mut self.queued, stream.submit());
        stream.wait(earlier);
        self.lateness = start.elapsed() / 2;
    }

    /// Says that some of a layer's experts are about to run, which ends any wait.
    pub fn note_wave(&mut self, layer: usize, is_first: bool) {
        let now = Instant::now();
        let waiting_since = self.waiting_since.take();
        if is_first {
            self.note_picks(layer, waiting_since.unwrap_or(now));
        }
        if waiting_since.is_some() {
            self.landed = Some(now - std::mem::take(&mut self.lateness));
        }
    }

    fn note_picks(&mut self, layer: usize, now: Instant) {
        let (picked, landed) = (self.picked.replace((layer, now)), self.landed.take());
        if let Some(((before, picked), landed)) = picked.zip(landed)
            && before + 1 == layer
            && self.trial.add_layer(landed.saturating_duration_since(picked), now - landed)
        {
            self.on_battery = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a cycle that has pulses. Work takes 300 microseconds with them, and without them
    /// 250 until two seconds have passed, and then `slowed`.
    fn share_with_pulses(trial: &mut Trial, slowed: u64) -> f64 {
        let (mut layers, mut pulsed, mut quiet) = (0, 0, 0);
        loop {
            let pulses = trial.pulses();
            (layers, pulsed) = (layers + 1, pulsed + u32::from(pulses));
            quiet = if pulses { 0 } else { quiet + 1 };
            let work = [(pulses, 300), (quiet < 400, 250)].into_iter().find(|case| case.0);
            let work = Duration::from_micros(work.map_or(slowed, |case| case.1));
            if trial.add_layer(Duration::from_millis(5) - work, work) {
                return f64::from(pulsed) / f64::from(layers);
            }
        }
    }

    #[test]
    fn pulses_are_kept_only_while_the_gpu_would_slow_down_even_if_late() {
        let mut trial = Trial::default();
        assert!(share_with_pulses(&mut trial, 900) > 0.95);
        assert!((0.01..0.05).contains(&share_with_pulses(&mut trial, 250)));
        assert!(share_with_pulses(&mut trial, 900) > 0.95);
    }

    #[test]
    fn there_are_no_pulses_on_battery() {
        let wants =
            |on_battery| Clock { on_battery: Some(on_battery), ..Clock::default() }.wants_pulses();
        assert_eq!([wants(false), wants(true)], [true, false]);
    }
}
