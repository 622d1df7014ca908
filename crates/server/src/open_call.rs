//! Keeps a stream honest about a call whose arguments have begun to go out.
//!
//! No dialect can take arguments back, and some clients mend half a call and run it. So a call that
//! does not end as it began fails its stream. Only the token limit may leave one unfinished, which
//! clients know from the finish reason.

use crate::failure::{Failure, Kind, Result};
use crate::reply::{Arguments, Ending, Piece};

/// What has been sent of the call.
#[derive(Default)]
pub struct OpenCall(Option<Arguments>);

impl OpenCall {
    /// Refuses a piece that does not go on from what was sent.
    pub fn follow(&mut self, piece: &Piece) -> Result<()> {
        match (self.0.take(), piece) {
            (None, Piece::Arguments(first)) => self.0 = Some(first.clone()),
            (Some(mut sent), Piece::Arguments(more)) if sent.name == more.name => {
                sent.json += &more.json;
                self.0 = Some(sent);
            }
            (Some(sent), Piece::Call(call))
                if sent.name == call.name && call.arguments.to_string().starts_with(&sent.json) => {
            }
            (Some(_), _) => return Err(broken()),
            (None, _) => {}
        }
        Ok(())
    }

    pub fn end(&self, ending: &Ending) -> Result<()> {
        if self.0.is_some() && *ending != Ending::Length { Err(broken()) } else { Ok(()) }
    }
}

fn broken() -> Failure {
    let message = "the model wrote a broken tool call. Do not run it; send the request again.";
    Failure::new(Kind::Internal, message)
}
