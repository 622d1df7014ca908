//! The routers' picks, as they reach the host.
//!
//! A kernel writes them into host memory, a word for each, and the host watches that memory instead
//! of waiting for the device. So it has them while the device goes on.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use spillway_ops::{Error, Remedy, Result};
use spillway_store::ExpertId;

use crate::{ExpertDevice, Mailbox};

const NOT_YET: u32 = u32::MAX;
/// Looks at a mailbox between two questions to the driver, which take a microsecond or two.
const SPINS: usize = 1024;

pub fn empty(device: &impl ExpertDevice, Mailbox { start, picks, .. }: Mailbox) {
    device.mail()[start..][..picks].iter().for_each(|word| word.store(NOT_YET, Relaxed));
}

/// Waits for the picks of a router that has been started, and calls `meanwhile` now and then until
/// they come. The work before that router has then ended. If they have to be fetched, so are the
/// words `among` which they lie, whose routers must all have been started.
pub fn receive<D: ExpertDevice>(
    device: &mut D,
    (mailbox, among): (Mailbox, Option<Range<usize>>),
    picks: &mut Vec<ExpertId>,
    mut meanwhile: impl FnMut(&mut D) -> Result<()>,
) -> Result<()> {
    let words = mailbox.start..mailbox.start + mailbox.picks;
    picks.clear();
    let mut collect = |device: &D| {
        let words = &device.mail()[words.clone()];
        (0..SPINS).any(|_| {
            std::hint::spin_loop();
            let next = words[picks.len()..].iter().map(|word| word.load(Relaxed));
            picks.extend(next.take_while(|&pick| pick != NOT_YET).map(|pick| pick as ExpertId));
            picks.len() == words.len()
        })
    };
    while !collect(device) {
        meanwhile(device)?;
        if device.has_ended(mailbox)? && !collect(device) {
            device.fetch_mail(among.unwrap_or(words.clone()))?;
            let remedies = [Remedy::Advice("start again"), Remedy::Backend("cpu")];
            let lost = || Error::device("the GPU lost a router's result.", remedies);
            return collect(device).then_some(()).ok_or_else(lost);
        }
    }
    Ok(())
}
