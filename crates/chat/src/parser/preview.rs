//! The arguments of a long call, in pieces, while the model is still writing them.

use serde_json::Value;

use super::calls::Candidate;

/// A shorter call is soon whole. It waits until then, since what is shown cannot be taken back.
const FEWEST_BYTES: usize = 128;
/// A call is read from its start each time that it has grown by this part of its length.
const GROWTH_DIVISOR: usize = 128;

/// What has been shown of the call that starts at `offset`.
#[derive(Default)]
pub(super) struct Preview {
    offset: usize,
    due_bytes: usize,
    shown: String,
}

impl Preview {
    /// The tool's name and the next piece, if `text` has one. The pieces are never whole JSON.
    pub fn next(&mut self, call: &Candidate, offset: usize, text: &str) -> Option<(String, &str)> {
        if offset != self.offset {
            *self = Self { offset, ..Self::default() };
        }
        if text.len() < self.due_bytes.max(FEWEST_BYTES) {
            return None;
        }
        self.due_bytes = text.len() + text.len() / GROWTH_DIVISOR;
        let (name, arguments) = call.partial(text)?;
        let json = Value::Object(arguments).to_string();
        // What is open has been closed, and will go on from before there.
        let json = json.trim_end_matches(['"', '}', ']', '\\']);
        let piece = json.strip_prefix(&self.shown).filter(|_| json.len() >= FEWEST_BYTES)?;
        let start = self.shown.len();
        self.shown += piece;
        (!piece.is_empty()).then(|| (name, &self.shown[start..]))
    }
}
