//! What each dialect implements: a body's translation to the one request.

use serde_json::Value;

use crate::failure::Result;
use crate::field::Field;
use crate::reply::{Heading, Reply};
use crate::request::Request;

/// What a dialect makes of a body.
pub enum Translation {
    /// The request has been filled in, and this will word its answer.
    Ask(Box<dyn Reply>),
    /// Only the prompt's tokens are wanted.
    Count,
    /// The model is not needed.
    Done(Value),
}

pub type Translate = fn(&Field, &mut Request, Heading) -> Result<Translation>;
