//! What the machine, or the container, has to offer.

#[cfg(any(test, target_vendor = "apple"))]
pub mod darwin;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_vendor = "apple", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod platform;
#[cfg(not(target_vendor = "apple"))]
mod portable;
mod threads;

use std::fs;
use std::path::Path;

use sysinfo::System;

pub use self::platform::{peak_resident_bytes, pressure, resident_bytes};
use self::threads::Cores;

/// The system's own word on its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "each system has some of the levels")]
pub enum Pressure {
    Normal,
    Raised,
    Critical,
}

/// The memory of the machine, or of the container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    /// All of it.
    pub total_bytes: u64,
    /// What can be taken without pushing anything but cached files out.
    pub free_bytes: u64,
}

impl Machine {
    /// As it is now.
    pub fn detect() -> Self {
        let mut system = System::new();
        system.refresh_memory();
        let machine =
            Self { total_bytes: system.total_memory(), free_bytes: platform::free_bytes(&system) };
        if !cfg!(target_os = "linux") {
            return machine;
        }
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        machine.within_groups(Path::new("/sys/fs/cgroup"), &membership)
    }

    /// Applies the limit of each of Linux's control groups that holds the process, version 1 or 2.
    /// `sysinfo` sees only the outermost group, and so misses a systemd unit's limit.
    fn within_groups(mut self, root: &Path, membership: &str) -> Self {
        const FIRST: [&str; 3] = ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"];
        const SECOND: [&str; 3] = ["memory.max", "memory.current", ""];
        for line in membership.lines() {
            let (root, group, [limit, usage, prefix]) =
                match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                    [_, "memory", group] => (root.join("memory"), group, FIRST),
                    [_, "", group] => (root.into(), group, SECOND),
                    _ => continue,
                };
            let group = root.join(group.trim_start_matches('/'));
            for folder in group.ancestors().take_while(|folder| folder.starts_with(&root)) {
                let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default();
                let Ok(limit) = read(limit).trim().parse::<u64>() else { continue };
                let statistics = read("memory.stat");
                let cached = ["active_file ", "inactive_file "]
                    .map(|name| number_after(&statistics, &format!("{prefix}{name}")).unwrap_or(0));
                let used = read(usage).trim().parse::<u64>().unwrap_or(0);
                let used = used.saturating_sub(cached.iter().sum());
                self.total_bytes = self.total_bytes.min(limit);
                self.free_bytes = self.free_bytes.min(limit.saturating_sub(used));
            }
        }
        self
    }
}

/// The number on the line that starts with `label`.
fn number_after(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

/// The cores that are worth a thread each.
pub fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let alike = || Cores { fast: System::physical_core_count().unwrap_or(allowed), slow: 0 };
    threads::count(platform::cores().filter(|cores| cores.fast > 0).unwrap_or_else(alike), allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: Machine = Machine { total_bytes: 64_000, free_bytes: 50_000 };

    fn within(membership: &str, files: &[(&str, &str)]) -> Machine {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        HOST.within_groups(root.path(), membership)
    }

    #[test]
    fn the_tightest_enclosing_limit_holds_and_cached_files_count_as_free() {
        let files = [
            ("outer/memory.max", "8000\n"),
            ("outer/memory.current", "3000\n"),
            ("outer/memory.stat", "anon 1000\nactive_file 500\ninactive_file 1500\n"),
            ("outer/inner/memory.max", "max\n"),
        ];
        let machine = within("0::/outer/inner\n", &files);
        assert_eq!(machine, Machine { total_bytes: 8000, free_bytes: 7000 });
    }

    #[test]
    fn a_first_version_container_sees_its_own_group_at_the_root() {
        let files =
            [("memory/memory.limit_in_bytes", "4000"), ("memory/memory.usage_in_bytes", "900")];
        let machine = within("5:cpu:/docker/1\n4:memory:/docker/1\n", &files);
        assert_eq!(machine, Machine { total_bytes: 4000, free_bytes: 3100 });
    }

    #[test]
    fn this_machine_has_free_memory_and_this_process_counts_what_it_touches() {
        const BYTES: usize = 96 << 20;
        let Machine { total_bytes, free_bytes } = Machine::detect();
        assert!((1..total_bytes).contains(&free_bytes), "{free_bytes} of {total_bytes}");
        let touched = std::hint::black_box(vec![1_u8; BYTES]);
        assert!((BYTES as u64..total_bytes).contains(&resident_bytes()));
        drop(touched);
        assert!(peak_resident_bytes() >= BYTES as u64);
    }

    #[test]
    #[cfg_attr(all(target_vendor = "apple", target_arch = "x86_64"), ignore = "it has no levels")]
    fn this_machine_tells_its_cores() {
        let Cores { fast, slow } = platform::cores().unwrap();
        assert!((1..=System::physical_core_count().unwrap()).contains(&(fast + slow)));
    }

    #[test]
    fn without_a_limit_the_host_counts() {
        assert_eq!(within("0::/\n", &[("memory.max", "max")]), HOST);
    }
}
