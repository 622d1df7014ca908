//! The routers' picks, as they reach the host.
//!
//! A kernel writes them straight into host memory, and the host watches that memory instead of
//! waiting for the card. So it has them while the card goes on with the experts that it holds.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use spillway_ops::Result;
use spillway_scheduler::{Mailbox, Mailboxes};
use spillway_store::ExpertId;

use crate::driver::{Address, Card, Pinned};

const NOT_YET: u32 = u32::MAX;
/// Looks at a mailbox between two questions to the driver, which take a microsecond or two.
const SPINS: usize = 1024;

pub struct Mail {
    words: Pinned,
    mailboxes: Mailboxes,
}

impl Mail {
    pub fn new(card: &Arc<Card>, mailboxes: Mailboxes, tokens: usize) -> Result<Self> {
        Ok(Self { words: Pinned::new(card, mailboxes.words(tokens))?, mailboxes })
    }

    /// Empties a mailbox, and gives its address.
    pub fn expect(&self, mailbox: Mailbox) -> Address {
        let words = self.mailboxes.place(mailbox);
        self.words.shared()[words.clone()].iter().for_each(|word| word.store(NOT_YET, Relaxed));
        self.words.at(words.start)
    }

    /// Adds to `picks` the next ones that come within a moment, and says whether it has them all.
    pub fn collect(&self, mailbox: Mailbox, picks: &mut Vec<ExpertId>) -> bool {
        let Range { start, end } = self.mailboxes.place(mailbox);
        for word in &self.words.shared()[start + picks.len()..end] {
            let mut looks = (0..SPINS).map(|_| word.load(Relaxed));
            let has_come = |&pick: &u32| {
                pick != NOT_YET || {
                    std::hint::spin_loop();
                    false
                }
            };
            let Some(pick) = looks.find(has_come) else { return false };
            picks.push(pick as ExpertId);
        }
        true
    }
}
