//! What each dialect implements: a body's translation to the one request.

use serde_json::Value;
use spillway_engine::{Service, TokenId};

use crate::failure::Result;
use crate::field::Field;
use crate::host::Need;
use crate::reply::{Heading, Reply};
use crate::request::Request;

/// What a dialect makes of a body.
pub enum Translation {
    /// The request has been filled in, and this will word its answer.
    Ask(Box<dyn Reply>),
    /// Only the prompt's tokens are wanted, and this makes JSON of them.
    Tokens(fn(&Service, &[TokenId]) -> Result<String>),
    /// The model is only to be loaded.
    Done(Value),
    /// The model is only to be unloaded.
    Unload(Value),
}

impl Translation {
    pub fn need(&self) -> Need {
        match self {
            Self::Ask(_) | Self::Done(_) => Need::Weights,
            Self::Tokens(_) => Need::Vocabulary,
            Self::Unload(_) => Need::Nothing,
        }
    }
}

pub type Translate = fn(&Field, &mut Request, Heading) -> Result<Translation>;
