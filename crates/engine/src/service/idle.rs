//! What the engine does while no request waits. Any of it may fail without harm, and a request that
//! meets the same fault will report it.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use crate::branches::Branches;
use crate::generation::Generation;
use crate::governor::PERIOD;
use crate::{Result, Session, TokenId};

/// Reading fewer tokens ahead gains less than a wrong guess would lose.
const FEWEST_TOKENS: usize = 32;

/// The cache is filled in turns of this length, and the status is brought up to date between them.
const WARMING_TURN: Duration = Duration::from_secs(1);

/// Fills the cache with the experts that were hot when the model was last used.
pub fn warm_up(session: &mut Session, inbox: &Inbox) {
    if !session.recall_heat() {
        return;
    }
    inbox.status().reading_ahead = true;
    loop {
        let (start, cached_experts) = (Instant::now(), inbox.status().cached_experts);
        let go_on = || {
            let mail = inbox.mail();
            mail.queue.is_empty() && !mail.is_closed && start.elapsed() < WARMING_TURN
        };
        let has_failed = session.memory_mut().warm(&go_on).is_err();
        inbox.status().observe(session);
        if has_failed || inbox.status().cached_experts <= cached_experts {
            break;
        }
    }
    inbox.status().reading_ahead = false;
}

/// Waits until there is something to do, or nothing ever will be. Meanwhile the expert cache follows
/// the governor.
pub fn rest(session: &mut Session, inbox: &Inbox) {
    let (ration, start) = (session.arena().ration.clone(), Instant::now());
    let period = if ration.is_governed() { PERIOD } else { Duration::MAX };
    let mut applied_bytes = 0;
    while !inbox.wait(period) {
        ration.set_idle(Some(start.elapsed()));
        let withheld_bytes = ration.withheld_bytes();
        if withheld_bytes != std::mem::replace(&mut applied_bytes, withheld_bytes) {
            let memory = session.memory_mut();
            let _ = memory.reserve(memory.demand(1), 1);
            inbox.status().observe(session);
        }
    }
    ration.set_idle(None);
}

/// Reads the prompt that was expected last, unless a request waits.
pub fn read_expected(session: &mut Session, inbox: &Inbox) {
    let next = {
        let mut mail = inbox.mail();
        if mail.queue.is_empty() { mail.expected.pop_back() } else { None }
    };
    let Some(prompt) = next else { return };
    let (tokens, is_recurrent) = (prompt.tokens(), session.arena().is_recurrent());
    let is_nearly_held = session.memory().sequences().iter().any(|sequence| {
        sequence.common(tokens) == tokens.len()
            || sequence.resumable(tokens, is_recurrent) + FEWEST_TOKENS > tokens.len()
    });
    let branches = Branches::of(&prompt).without_turn();
    if !is_nearly_held && let Ok(mut generation) = session.begin(tokens, &prompt.images, branches) {
        inbox.status().reading_ahead = true;
        let _ = read_ahead(session, inbox, &mut generation, tokens);
        inbox.status().reading_ahead = false;
        session.end(&generation);
    }
}

/// A request pauses it within a layer, and goes on with the chunk if it has those tokens.
fn read_ahead(
    session: &mut Session,
    inbox: &Inbox,
    generation: &mut Generation,
    tokens: &[TokenId],
) -> Result<()> {
    let files = session.memory().files().clone();
    let is_wanted = || {
        let mail = inbox.mail();
        !mail.queue.is_empty() || mail.is_closed
    };
    while session.held(generation) < tokens.len() && !is_wanted() {
        _ = session.read_chunk(generation, tokens, &is_wanted, &mut |_| {
            inbox.status().record_reads(files.bytes_read());
            ControlFlow::Continue(())
        })?;
        inbox.status().observe(session);
    }
    Ok(())
}
