//! Messages to tokens, through the model's own template, and an answer back to its parts.

#![forbid(unsafe_code)]

mod error;
mod guard;
mod jinja;
mod json;
mod message;
mod source;
mod splitter;
mod template;

pub use error::Error;
pub use message::{Message, Options, Role};
pub use splitter::{Part, Splitter};
pub use template::{Prompt, Template};
