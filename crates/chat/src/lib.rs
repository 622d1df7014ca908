//! Messages to tokens, through the model's own template, and an answer back to its parts.

#![forbid(unsafe_code)]

mod error;
mod guard;
mod jinja;
mod json;
mod message;
mod request;
mod source;
mod splitter;
mod template;
mod tool;

pub use error::Error;
pub use message::{Message, Options, Role};
pub use request::{ChatOptions, Effort};
pub use splitter::{Part, Splitter};
pub use template::{Prompt, Template};
pub use tool::{Tool, ToolCall, ToolChoice};
