//! Who takes each of a card's misses: the bus, or the CPU, which computes it where it lies.
//!
//! The CPU's time grows with an expert's picks and the bus's does not, so the CPU takes the experts
//! with the fewest, for as long as it would still finish first. Both are timed as they work.

use std::time::{Duration, Instant};

use spillway_ops::CpuShare;
use spillway_store::ExpertId;

/// An expert takes the CPU twice as long with so many more picks than one. It is about 8 with
/// AVX-512, and 4 with AVX2.
const DOUBLING_PICKS: f64 = 6.0;
/// From the end of a copy until the card has run its expert.
const WAVE_SECONDS: f64 = 20e-6;
/// What timing a copy adds to it.
const TIMING: Duration = Duration::from_micros(8);
/// One copy in so many is timed, since the host must wait for it.
const COPIES_FOR_A_SAMPLE: u32 = 128;
/// A CPU that has lost so many layers in a row is timed afresh.
const LAYERS_FOR_A_TRIAL: u32 = 512;
/// After so many, the next layer's input is not sent to it beforehand.
const LAYERS_TO_EXPECT: u32 = 16;
/// For a few tokens, the CPU must be so many times as fast as the bus. Its experts go up later anyway,
/// prefetch hides much of a fast bus's time, and the host cannot record the next layer while it computes.
const FEW_TOKENS_ADVANTAGE: f64 = 2.0;
/// In a long chunk, the CPU starts only once the copies have been queued, which takes this for each.
/// It aims at a part of the bus's time, since copies in a row are faster than a timed one.
const QUEUING_SECONDS: f64 = 10e-6;
const LONG_CHUNK_AIM: f64 = 0.85;
/// The card idles behind a CPU that ends after the bus. That cuts the aim by the first of these, and
/// every long layer raises it by the second, so about one layer in six is late at worst.
const LATE_CUT: f64 = 0.75;
const RECOVERY: f64 = 1.05;
const LOWEST_AIM: f64 = 0.1;

/// Seconds for each byte.
#[derive(Clone, Copy)]
struct Rate {
    seconds: f64,
    samples: u32,
}

impl Rate {
    const UNKNOWN: Self = Self { seconds: f64::INFINITY, samples: 0 };
    /// The first samples meet cold memory and sleeping threads, so the best of them counts.
    const FIRST_SAMPLES: u32 = 8;
    /// Later ones make a moving average of about so many, which is about a token's layers.
    const AVERAGED_SAMPLES: f64 = 32.0;

    fn is_new(self) -> bool {
        self.samples < Self::FIRST_SAMPLES
    }

    /// A stall of the whole machine is little evidence, so a sample is cut to twice the rate. Gives it.
    fn add(&mut self, time: Duration, bytes: f64) -> f64 {
        let sample = (time.as_secs_f64().max(1e-9) / bytes).min(2.0 * self.seconds);
        if self.is_new() {
            *self = Self { seconds: self.seconds.min(sample), samples: self.samples + 1 };
        } else {
            self.seconds += (sample - self.seconds) / Self::AVERAGED_SAMPLES;
        }
        sample
    }
}

/// The CPU, in passes of one kind.
#[derive(Clone, Copy)]
struct Cpu {
    rate: Rate,
    lost_layers: u32,
}

/// An expert that the card lacks.
#[derive(Clone, Copy)]
pub struct Miss {
    pub expert: ExpertId,
    pub picks: usize,
    pub is_in_memory: bool,
}

/// The terms on which one layer is divided.
#[derive(Clone, Copy)]
pub struct Terms {
    pub share: CpuShare,
    pub is_few: bool,
    /// The most that the CPU has room for.
    pub picks: usize,
    /// Those of an expert, and of one pick's output.
    pub expert_bytes: usize,
    pub output_bytes: usize,
}

pub struct Split {
    bus: Rate,
    /// When the copies so far should have ended, and how many there were since the last sample.
    bus_end: Instant,
    untimed_copies: Option<u32>,
    /// For a long chunk, and for a few tokens.
    cpus: [Cpu; 2],
    long_chunk_aim: f64,
    misses: Vec<Miss>,
    /// For each expert of the present layer.
    is_cpus: Vec<bool>,
}

impl Split {
    pub fn new(layer_experts: usize) -> Self {
        Self {
            bus: Rate::UNKNOWN,
            bus_end: Instant::now(),
            untimed_copies: None,
            cpus: [Cpu { rate: Rate::UNKNOWN, lost_layers: 0 }; 2],
            long_chunk_aim: LONG_CHUNK_AIM,
            misses: Vec::with_capacity(layer_experts),
            is_cpus: vec![false; layer_experts],
        }
    }

    /// Says that the bus is idle, and gives the CPU nothing of the present layer.
    pub fn settle(&mut self) {
        self.is_cpus.fill(false);
        // Or else a rate that is too low would keep the bus from ever being timed again.
        self.bus_end = Instant::now();
    }

    /// Divides a layer's misses, and says whether the CPU has any.
    pub fn divide(&mut self, terms: Terms, misses: impl Iterator<Item = Miss>) -> bool {
        self.is_cpus.fill(false);
        self.misses.clear();
        if terms.share == CpuShare::None {
            return false;
        }
        self.untimed_copies.get_or_insert(0);
        self.misses.extend(misses);
        self.misses.sort_unstable_by_key(|miss| (!miss.is_in_memory, miss.picks, miss.expert));
        let mut count = match terms.share {
            CpuShare::All => self.misses.len(),
            // The odd one goes to either, so that both have some of a token's lone misses.
            CpuShare::Half => {
                let odd = self.misses.first().map_or(0, |miss| usize::from(miss.expert % 2));
                (self.misses.len() + odd) / 2
            }
            _ => self.balance(terms),
        };
        let mut picks: usize = self.misses[..count].iter().map(|miss| miss.picks).sum();
        while picks > terms.picks {
            count -= 1;
            picks -= self.misses[count].picks;
        }
        self.misses[..count].iter().for_each(|miss| self.is_cpus[usize::from(miss.expert)] = true);
        count > 0
    }

    /// How many of the sorted misses the CPU should take. What the disk has yet to bring goes up,
    /// since the bus is the faster of those two.
    fn balance(&mut self, Terms { is_few, expert_bytes, output_bytes, .. }: Terms) -> usize {
        let offered = &self.misses[..self.misses.partition_point(|miss| miss.is_in_memory)];
        if offered.is_empty() || self.bus.is_new() {
            return 0;
        }
        let mut copy_seconds = expert_bytes as f64 * self.bus.seconds;
        if !is_few {
            self.long_chunk_aim = LONG_CHUNK_AIM.min(RECOVERY * self.long_chunk_aim);
            copy_seconds = self.long_chunk_aim * copy_seconds - QUEUING_SECONDS;
        }
        let backlog = self.bus_end.saturating_duration_since(Instant::now()).as_secs_f64();
        let mut lead = backlog + WAVE_SECONDS + self.misses.len() as f64 * copy_seconds;
        let may_help = !is_few || self.has_advantage();
        let cpu = &mut self.cpus[usize::from(is_few)];
        if cpu.lost_layers >= LAYERS_FOR_A_TRIAL {
            cpu.rate = Rate::UNKNOWN;
        }
        let ends_first = |miss: &&Miss| {
            lead -= work(expert_bytes, 1, miss.picks) * cpu.rate.seconds;
            lead -= (miss.picks * output_bytes) as f64 * self.bus.seconds;
            let ends_first = lead > 0.0;
            lead -= copy_seconds;
            may_help && ends_first
        };
        let count = offered.iter().take_while(ends_first).count().max(cpu.rate.is_new().into());
        cpu.lost_layers = if count == 0 { cpu.lost_layers + 1 } else { 0 };
        count
    }

    pub fn is_cpus(&self, expert: ExpertId) -> bool {
        self.is_cpus[usize::from(expert)]
    }

    /// Whether the CPU is likely to have some of a few tokens' misses.
    pub fn expects_cpu(&self, share: CpuShare) -> bool {
        share != CpuShare::None && self.cpus[1].lost_layers < LAYERS_TO_EXPECT
    }

    /// Whether a token's miss is better computed than prefetched.
    pub fn prefers_cpu(&self, share: CpuShare) -> bool {
        share == CpuShare::All || share == CpuShare::Auto && self.has_advantage()
    }

    fn has_advantage(&self) -> bool {
        FEW_TOKENS_ADVANTAGE * self.cpus[1].rate.seconds < self.bus.seconds
    }

    pub fn add_cpu_time(&mut self, terms: Terms, [experts, picks]: [usize; 2], time: Duration) {
        let work = work(terms.expert_bytes, experts, picks);
        self.cpus[usize::from(terms.is_few)].rate.add(time, work);
    }

    /// Says that the bus ended its share of a long chunk's layer before the CPU did.
    pub fn add_late_layer(&mut self) {
        self.long_chunk_aim = LOWEST_AIM.max(LATE_CUT * self.long_chunk_aim);
        self.bus_end = Instant::now();
    }

    /// Whether the copies so far should have ended by then.
    pub fn is_bus_free(&self, time: Instant) -> bool {
        self.bus_end <= time
    }

    pub fn wants_copy_timed(&self) -> bool {
        let is_due = |copies| self.bus.is_new() || copies >= COPIES_FOR_A_SAMPLE;
        self.untimed_copies.is_some_and(is_due) && self.is_bus_free(Instant::now())
    }

    /// Counts a copy that has been queued, or that has ended in so much `time`.
    pub fn add_copy(&mut self, bytes: usize, time: Option<Duration>) {
        let Some(copies) = &mut self.untimed_copies else { return };
        if let Some(time) = time {
            *copies = 0;
            // A bus's rate hardly varies, so a slow sample is nearly always the host's delay.
            let sample = self.bus.add(time.saturating_sub(TIMING).max(time / 2), bytes as f64);
            self.bus.seconds = self.bus.seconds.min(sample);
        } else if !self.bus.is_new() {
            *copies = copies.saturating_add(1);
            let time = Duration::from_secs_f64(bytes as f64 * self.bus.seconds);
            self.bus_end = self.bus_end.max(Instant::now()) + time;
        }
    }
}

/// The bytes that the CPU could have gone through for one pick, in the time of so many.
fn work(expert_bytes: usize, experts: usize, picks: usize) -> f64 {
    expert_bytes as f64 * (experts as f64 + (picks - experts) as f64 / DOUBLING_PICKS)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 1_000_000;
    const LONG: Terms = Terms {
        share: CpuShare::Auto,
        is_few: false,
        picks: 1000,
        expert_bytes: BYTES,
        output_bytes: 0,
    };

    /// After so many microseconds for each expert, on the bus and on the CPU.
    fn timed(bus: u64, cpu: u64) -> Split {
        let mut split = Split::new(100);
        split.divide(LONG, std::iter::empty());
        for _ in 0..Rate::FIRST_SAMPLES {
            split.add_copy(BYTES, Some(TIMING + Duration::from_micros(bus)));
            split.add_cpu_time(LONG, [1, 1], Duration::from_micros(cpu));
        }
        split
    }

    fn cpus_percent(split: &mut Split) -> usize {
        split.divide(LONG, (0..100).map(|expert| Miss { expert, picks: 1, is_in_memory: true }));
        (0..100).filter(|&expert| split.is_cpus(expert)).count()
    }

    #[test]
    fn a_bus_that_was_timed_too_slow_is_timed_again_and_believed_at_once() {
        let mut split = timed(1_000_000, 100);
        assert!(cpus_percent(&mut split) > 95);
        (0..COPIES_FOR_A_SAMPLE).for_each(|_| split.add_copy(BYTES, None));
        assert!(!split.wants_copy_timed());
        split.settle();
        assert!(split.wants_copy_timed());
        split.add_copy(BYTES, Some(TIMING + Duration::from_micros(100)));
        assert_eq!(cpus_percent(&mut split), cpus_percent(&mut timed(100, 100)));
    }

    #[test]
    fn a_cpu_that_ends_after_the_bus_gets_less_until_it_stops_doing_so() {
        let mut split = timed(100, 100);
        let first = cpus_percent(&mut split);
        assert!((40..50).contains(&first), "{first}");
        (0..4).for_each(|_| split.add_late_layer());
        assert!(cpus_percent(&mut split) < first / 2);
        assert_eq!((0..30).map(|_| cpus_percent(&mut split)).last(), Some(first));
    }
}
