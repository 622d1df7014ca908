//! The free memory and the cores of a Mac, from the kernel's figures. This is built on every system,
//! so that it can be tested on recorded ones.

use std::ffi::{CStr, CString};

use super::Cores;

/// What Activity Monitor shows as unused, plus its "Cached Files". `sysctl` gives a value by its name.
///
/// Inactive pages do not count, since most are programs' own and would have to be compressed. These
/// values are always current, where `host_statistics64` repeats an answer for up to a second: long
/// enough for the governor to miss the memory that it has just given back.
pub fn free_bytes(sysctl: impl Fn(&CStr) -> Option<u64>) -> Option<u64> {
    // The pages that were read ahead are among the files', and not among the free ones.
    let pages = sysctl(c"vm.page_free_count")?
        + sysctl(c"vm.page_pageable_external_count")?
        + sysctl(c"vm.page_purgeable_count")?;
    Some(pages * sysctl(c"vm.pagesize")?)
}

/// The cores of every level but the efficiency cores'. Levels are told by name, since an M5 Pro has
/// two and both are fast. `sysctl` gives a value's bytes.
pub fn cores(sysctl: impl Fn(&CStr) -> Option<Vec<u8>>) -> Option<Cores> {
    let level = |level: usize| {
        let value = |name| sysctl(&CString::new(format!("hw.perflevel{level}.{name}")).ok()?);
        let is_fast = level == 0 || value("name").is_some_and(|it| !it.starts_with(b"Efficiency"));
        let count = u32::from_ne_bytes(value("physicalcpu")?.try_into().ok()?);
        is_fast.then_some(count as usize)
    };
    (0..).map_while(level).reduce(|sum, count| sum + count).map(|fast| Cores { fast, slow: 0 })
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const PAGE_BYTES: u64 = 16_384;

    /// Lines of `vm_stat`.
    #[derive(Clone, Copy)]
    pub struct Pages {
        pub free: u64,
        pub active: u64,
        pub inactive: u64,
        pub purgeable: u64,
        pub file_backed: u64,
        pub compressor: u64,
    }

    /// A Mac of 64 GiB, recorded in `cli/ocwarden/main_test.go` of github.com/pkyosx/OffiCraft. By
    /// Activity Monitor's formula, 43.72 of its 68.72 GB were in use.
    pub const ROOMY: Pages = Pages {
        free: 230_372,
        active: 1_482_390,
        inactive: 1_467_600,
        purgeable: 37_518,
        file_backed: 1_197_391,
        compressor: 652_133,
    };

    /// One with 22 GB in its compressor, recorded in `plugins/dev/scripts/catalyst-agent/host.test.mjs`
    /// of github.com/coalesce-labs/catalyst.
    const COMPRESSED: Pages = Pages {
        free: 112_322,
        active: 1_116_505,
        inactive: 1_108_757,
        purgeable: 20_353,
        file_backed: 739_653,
        compressor: 1_339_877,
    };

    impl Pages {
        pub fn free_bytes(self) -> u64 {
            let sysctl = |name: &CStr| match name.to_str().unwrap() {
                "vm.pagesize" => Some(PAGE_BYTES),
                "vm.page_free_count" => Some(self.free),
                "vm.page_purgeable_count" => Some(self.purgeable),
                "vm.page_pageable_external_count" => Some(self.file_backed),
                _ => None,
            };
            free_bytes(sysctl).unwrap()
        }
    }

    #[test]
    fn every_core_counts_but_the_efficiency_cores() {
        let fast = |levels: &[(&str, u32)]| {
            let sysctl = |name: &CStr| {
                let (level, key) =
                    name.to_str().ok()?.strip_prefix("hw.perflevel")?.split_once('.')?;
                let (kind, count) = levels.get(level.parse::<usize>().ok()?)?;
                Some(if key == "name" {
                    format!("{kind}\0").into()
                } else {
                    count.to_ne_bytes().into()
                })
            };
            cores(sysctl).map(|cores| cores.fast)
        };
        let m1 = fast(&[("Performance", 4), ("Efficiency", 4)]);
        let m5_max = fast(&[("Super", 6), ("Performance", 12)]);
        let m6 = fast(&[("Super", 2), ("Performance", 4), ("Efficiency", 6)]);
        assert_eq!([m1, m5_max, m6, fast(&[])], [Some(4), Some(18), Some(6), None]);
    }

    #[test]
    fn free_memory_is_what_activity_monitor_leaves() {
        // About a gigabyte of that Mac is in none of the kernel's counts.
        let left_bytes = 68_720_000_000 - 43_720_000_000;
        assert!((left_bytes - (1 << 30)..=left_bytes).contains(&ROOMY.free_bytes()));
    }

    #[test]
    fn a_full_compressor_hides_no_free_memory_and_active_memory_is_not_free() {
        let Pages { free, active, inactive, purgeable, compressor, .. } = COMPRESSED;
        // By `sysinfo` 0.37 nothing is free here, and by its later releases 38 GB.
        assert!(free + inactive + purgeable < compressor);
        assert_eq!((free + active + inactive) * PAGE_BYTES / 1_000_000_000, 38);
        assert_eq!(COMPRESSED.free_bytes() / 100_000_000, 142);
    }
}
