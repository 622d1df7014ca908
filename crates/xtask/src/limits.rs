//! The machine's limits. Measured around every run, they are also its control.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use spillway_cpu::{Cpu, memory_bytes_per_second};
use spillway_store::{ALIGNMENT, Region};

/// Far more than a processor's caches.
const MEMORY_BYTES: usize = 512 << 20;
/// A limit is the best sample in so long. Their median swings by a third from second to second on a
/// shared machine, which says nothing about a run of minutes.
const SAMPLING_TIME: Duration = Duration::from_secs(3);

/// An expert of Qwen3.6 at four bits, and about as many as a layer misses in a small cache.
const EXPERT_BYTES: usize = 1_769_472;
const EXPERTS_IN_FLIGHT: usize = 4;
/// Long enough to use up the burst that a rationed disk allows.
const DISK_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Limits {
    pub memory_bytes_per_second: f64,
    pub multiply_adds_per_second: f64,
    pub disk_bytes_per_second: f64,
}

/// By what share the processor's speed changed. The disk's is left out: only some runs depend on
/// it, and those are reported against it.
pub fn drift([before, after]: [Limits; 2]) -> f64 {
    let change =
        |of: fn(Limits) -> f64| of(before).max(of(after)) / of(before).min(of(after)) - 1.0;
    change(|all| all.memory_bytes_per_second).max(change(|all| all.multiply_adds_per_second))
}

pub fn mean([before, after]: [Limits; 2]) -> Limits {
    let mean = |of: fn(Limits) -> f64| of(before).midpoint(of(after));
    Limits {
        memory_bytes_per_second: mean(|all| all.memory_bytes_per_second),
        multiply_adds_per_second: mean(|all| all.multiply_adds_per_second),
        disk_bytes_per_second: mean(|all| all.disk_bytes_per_second),
    }
}

pub struct Probe {
    file: File,
    cpu: Cpu,
    threads: usize,
}

impl Probe {
    pub fn new(path: &Path, threads: usize) -> Result<Self> {
        #[cfg(target_os = "linux")]
        let flags = rustix::fs::OFlags::DIRECT;
        #[cfg(not(target_os = "linux"))]
        let flags = rustix::fs::OFlags::empty();
        let file = File::options().read(true).custom_flags(flags.bits() as i32).open(path);
        let file =
            file.with_context(|| format!("cannot open {} for direct reads", path.display()))?;
        let is_large = file.metadata()?.len() > 2 * EXPERT_BYTES as u64;
        ensure!(is_large, "{} is too small to time the disk.", path.display());
        Ok(Self { file, cpu: Cpu::new(threads)?, threads })
    }

    pub fn limits(&self) -> Result<Limits> {
        let mut memory = Region::new(MEMORY_BYTES)?;
        memory.fill(1);
        let best = |sample: &dyn Fn() -> f64| {
            let start = Instant::now();
            let samples = std::iter::from_fn(|| (start.elapsed() < SAMPLING_TIME).then(sample));
            samples.fold(0.0, f64::max)
        };
        Ok(Limits {
            memory_bytes_per_second: best(&|| memory_bytes_per_second(self.threads, &memory)),
            multiply_adds_per_second: best(&|| self.cpu.multiply_adds_per_second()),
            disk_bytes_per_second: self.disk_bytes_per_second(3)?,
        })
    }

    /// Also shows what a file with each expert in one piece would gain.
    pub fn describe(&self) -> Result<()> {
        let limits = self.limits()?;
        println!("Memory: {:.1} GB/s", limits.memory_bytes_per_second / 1e9);
        println!("Bytes multiplied: {:.0} billion/s", limits.multiply_adds_per_second / 1e9);
        let mut speeds = [1, 3, 9].map(|extents| (extents, Vec::new()));
        for _ in 0..3 {
            for (extents, speeds) in &mut speeds {
                speeds.push(self.disk_bytes_per_second(*extents)? / 1e9);
            }
        }
        for (extents, speeds) in speeds {
            println!("Disk, with an expert in {extents} extents: {speeds:.2?} GB/s");
        }
        Ok(())
    }

    /// Direct reads at random places, into huge pages as the engine's are.
    fn disk_bytes_per_second(&self, extents: usize) -> Result<f64> {
        let bytes = (EXPERT_BYTES / extents).next_multiple_of(ALIGNMENT);
        let places = (self.file.metadata()?.len() - bytes as u64) / ALIGNMENT as u64;
        let start = Instant::now();
        let read = || -> Result<usize> {
            let (mut buffer, mut total) = (Region::new(2 * Region::GRAIN)?, 0);
            while start.elapsed() < DISK_TIME {
                let offset = fastrand::u64(..places) * ALIGNMENT as u64;
                total += self.file.read_at(&mut buffer[..bytes], offset)?;
            }
            Ok(total)
        };
        let total = std::thread::scope(|scope| {
            let readers: Vec<_> =
                (0..extents * EXPERTS_IN_FLIGHT).map(|_| scope.spawn(read)).collect();
            readers
                .into_iter()
                .map(|reader| reader.join().expect("it does not panic"))
                .sum::<Result<usize>>()
        })?;
        Ok(total as f64 / start.elapsed().as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drift_is_the_larger_change_of_memory_and_arithmetic() {
        let limits = |memory_bytes_per_second, multiply_adds_per_second, disk_bytes_per_second| {
            Limits { memory_bytes_per_second, multiply_adds_per_second, disk_bytes_per_second }
        };
        assert_eq!(drift([limits(20.0, 200.0, 1.0), limits(16.0, 210.0, 9.0)]), 0.25);
    }
}
