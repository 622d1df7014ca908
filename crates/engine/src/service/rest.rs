//! Waiting for a request, while the expert cache follows the governor.

use std::time::{Duration, Instant};

use super::scheduler::Scheduler;
use crate::governor::PERIOD;

impl Scheduler {
    /// Returns when there is something to do, or nothing ever will be.
    pub(super) fn rest(&mut self) {
        let (ration, start) = (self.session.arena().ration.clone(), Instant::now());
        let period = if ration.is_governed() { PERIOD } else { Duration::MAX };
        let mut applied_bytes = 0;
        while !self.inbox.wait(period) {
            ration.set_idle(Some(start.elapsed()));
            let withheld_bytes = ration.withheld_bytes();
            if withheld_bytes != std::mem::replace(&mut applied_bytes, withheld_bytes) {
                let runner = &mut self.session.conversations.runner;
                // A device that fails here will fail the next request too, which reports it.
                let _ = runner.reserve(runner.demand(1), 1);
                self.observe();
            }
        }
        ration.set_idle(None);
    }
}
