//! Keeping the folder within its quota, and the day's writes within their limit.

use std::io;

use super::folder::{Folder, Listing, MOST_FILES};
use super::ledger;
use super::record::Label;
use super::trail::Trail;
use crate::state::thinnest;
use crate::{Bytes, Error, ErrorKind, Fix, Setting, StateOptions};

/// Snapshots along one conversation. Thinned, they cover any length with a short way back.
const MOST_SNAPSHOTS: usize = 16;

/// Removes the files that were used longest ago, except those that the checkpoint builds on.
pub fn make_room(
    folder: &Folder,
    options: &StateOptions,
    listing: &mut Listing,
    trail: &Trail,
    bytes: u64,
    files: usize,
) -> io::Result<()> {
    let quota_bytes = options.quota_bytes;
    let is_needed =
        |label: &Label| trail.pieces.contains(label) || trail.snapshots.last() == Some(label);
    let needed = listing.entries.iter().filter(|entry| is_needed(&entry.label));
    let (needed_bytes, mut held_bytes) =
        (bytes + needed.map(|entry| entry.bytes).sum::<u64>(), listing.bytes());
    let most_bytes = quota_bytes.min(held_bytes.saturating_add(folder.writable_bytes()));
    if needed_bytes > quota_bytes {
        let message = format!("it is larger than the quota of {}.", Bytes(quota_bytes));
        return Err(beyond(Setting::StateQuota, message));
    }
    if needed_bytes > most_bytes {
        return Err(io::ErrorKind::StorageFull.into());
    }
    if bytes > 0 && !ledger::spend(&folder.path, bytes, options.daily_limit_bytes)? {
        let limit = Bytes(options.daily_limit_bytes);
        let message = format!("today's writes have reached their limit of {limit}.");
        return Err(beyond(Setting::StateDailyLimit, message));
    }
    listing.entries.sort_unstable_by_key(|entry| entry.used);
    let mut held_files = listing.entries.len();
    listing.entries.retain(|entry| {
        let is_over = held_bytes + bytes > most_bytes || held_files + files > MOST_FILES;
        let stays = !is_over || is_needed(&entry.label);
        if !stays {
            folder.remove(&entry.label);
            (held_bytes, held_files) = (held_bytes - entry.bytes, held_files - 1);
        }
        stays
    });
    Ok(())
}

fn beyond(limit: Setting, message: String) -> io::Error {
    io::Error::other(Error::new(ErrorKind::Io, message).fixed_by([Fix::Raise(limit)]))
}

/// Removes the snapshots that are missed least, if the trail has too many.
pub fn thin(folder: &Folder, trail: &mut Trail, anchor: usize) {
    while trail.snapshots.len() > MOST_SNAPSHOTS {
        let positions: Vec<_> = trail.snapshots.iter().map(|label| label.positions.end).collect();
        let Some(index) = thinnest(&positions, anchor) else { return };
        folder.remove(&trail.snapshots.remove(index));
    }
}
