use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

pub use super::portable::{free_bytes, resident_bytes};
use super::{Cores, Pressure, number_after};

pub fn peak_resident_bytes() -> u64 {
    // `getrusage` would also count the parent's memory, up to the `exec`.
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    number_after(&status, "VmHWM:").unwrap_or(0) * 1024
}

/// The available memory falls before anything is swapped, so it says all that there is to say.
pub fn pressure() -> Pressure {
    Pressure::Normal
}

pub fn cores() -> Option<Cores> {
    cores_in(Path::new("/sys/devices"))
}

/// Arm's kernels give each core's speed as a capacity. Intel's slow cores are in a list of their own.
fn cores_in(devices: &Path) -> Option<Cores> {
    let atoms = fs::read_to_string(devices.join("cpu_atom/cpus")).unwrap_or_default();
    let is_atom = |number: usize| {
        atoms.trim().split(',').any(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            first.parse().is_ok_and(|first: usize| first <= number)
                && last.parse().is_ok_and(|last: usize| number <= last)
        })
    };
    // A processor that is offline has no topology.
    let core = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.strip_prefix("cpu")?.parse().ok()?;
        let read = |name| fs::read_to_string(entry.path().join(name)).ok();
        let capacity = read("cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(1);
        Some((read("topology/thread_siblings_list")?, (capacity, is_atom(number))))
    };
    let found: BTreeMap<String, (u32, bool)> =
        fs::read_dir(devices.join("system/cpu")).ok()?.flatten().filter_map(core).collect();
    let (most, mut cores) = (found.values().max()?.0, Cores::default());
    for (capacity, is_atom) in found.into_values().filter(|core| 2 * core.0 >= most) {
        *if is_atom || 3 * capacity < 2 * most { &mut cores.slow } else { &mut cores.fast } += 1;
    }
    Some(cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each kind has its cores, the hardware threads of each, and its capacity if the kernel gives one.
    fn cores_of(kinds: &[(usize, usize, Option<u32>)], atoms: &str) -> (usize, usize) {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: String| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text + "\n").unwrap();
        };
        write("cpu_atom/cpus", atoms.into());
        write("system/cpu/cpu999/online", "0".into());
        let mut first = 0;
        for &(_, threads, capacity) in kinds.iter().flat_map(|kind| vec![kind; kind.0]) {
            for folder in (first..first + threads).map(|it| format!("system/cpu/cpu{it}")) {
                let siblings = format!("{first}-{}", first + threads - 1);
                write(&format!("{folder}/topology/thread_siblings_list"), siblings);
                capacity.inspect(|it| write(&format!("{folder}/cpu_capacity"), it.to_string()));
            }
            first += threads;
        }
        cores_in(root.path()).map(|cores| (cores.fast, cores.slow)).unwrap()
    }

    #[test]
    fn cores_are_told_apart_by_intels_list_and_by_their_capacity() {
        let core_i5_1235u = cores_of(&[(2, 2, None), (8, 1, None)], "4-11");
        let ryzen_7_7840u = cores_of(&[(8, 2, Some(1024))], "");
        let rk3588 = cores_of(&[(4, 1, Some(414)), (4, 1, Some(1024))], "");
        assert_eq!([core_i5_1235u, ryzen_7_7840u, rk3588], [(2, 8), (8, 0), (4, 0)]);
    }
}
