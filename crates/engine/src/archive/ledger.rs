//! The bytes written to a folder today, by all processes: one line of text, `1 DAY BYTES`. The
//! first number is the format's version, and days are counted from 1970 in UTC.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const NAME: &str = "written-today";

/// Another process holds the lock for microseconds, unless it was stopped.
const LOCK_TRIES: usize = 20;

pub fn today() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / 86_400
}

pub fn written_bytes(folder: &Path) -> u64 {
    File::open(folder.join(NAME)).map_or(0, |file| read(&file))
}

/// Adds `bytes`, unless that would pass `limit_bytes`. Says whether it did.
pub fn spend(folder: &Path, bytes: u64, limit_bytes: u64) -> io::Result<bool> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file =
        options.read(true).write(true).create(true).truncate(false).open(folder.join(NAME))?;
    for _ in (0..LOCK_TRIES).take_while(|_| file.try_lock().is_err()) {
        std::thread::sleep(Duration::from_millis(1));
    }
    let total_bytes = read(&file).saturating_add(bytes);
    if total_bytes <= limit_bytes {
        let line = format!("1 {} {total_bytes}\n", today());
        file.rewind()?;
        file.write_all(line.as_bytes())?;
        file.set_len(line.len() as u64)?;
    }
    Ok(total_bytes <= limit_bytes)
}

fn read(mut file: &File) -> u64 {
    let mut line = [0; 64];
    let length = file.read(&mut line).unwrap_or(0);
    let line = String::from_utf8_lossy(&line[..length]);
    let bytes = line.strip_prefix(&format!("1 {} ", today())).and_then(|rest| rest.lines().next());
    bytes.and_then(|bytes| bytes.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_stops_at_the_limit_and_starts_again_each_day() {
        let folder = tempfile::tempdir().unwrap();
        let spend = |bytes| spend(folder.path(), bytes, 100).unwrap();
        assert_eq!([spend(60), spend(60), spend(40)], [true, false, true]);
        assert_eq!(written_bytes(folder.path()), 100);
        for stale in [format!("1 {} 100\n", today() - 1), "nonsense".into()] {
            std::fs::write(folder.path().join(NAME), stale).unwrap();
            assert!(spend(7) && written_bytes(folder.path()) == 7);
        }
    }
}
