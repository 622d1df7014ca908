//! What the engine does while no request waits. Any of it may fail without harm, and a request that
//! meets the same fault will report it.

use std::ops::ControlFlow;

use super::inbox::Inbox;
use crate::branches::Branches;
use crate::generation::Generation;
use crate::{Result, Session, TokenId};

/// Reading fewer tokens ahead gains less than a wrong guess would lose.
const FEWEST_TOKENS: usize = 32;

/// Waits until there is something to do, or nothing ever will be. Meanwhile the caches fill.
pub fn rest(session: &mut Session, inbox: &Inbox) {
    let is_wanted = || inbox.mail().has_work();
    if is_wanted() {
        return;
    }
    let mut rest = session.begin_rest();
    while !inbox.wait(rest.pause(session.memory())) {
        inbox.status().reading_ahead = rest.is_filling();
        if rest.step(session.memory_mut(), &is_wanted) {
            let mut status = inbox.status();
            status.observe(session);
            status.reading_ahead = rest.is_filling();
        }
    }
    inbox.status().reading_ahead = false;
    rest.end(session.memory());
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
