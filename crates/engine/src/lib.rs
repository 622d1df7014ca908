//! Runs mixture-of-experts language models far larger than memory. The dense weights stay in
//! memory, and the routed experts are read from the model's own file into a bounded cache.
//!
//! Open a [`Model`], make a [`Plan`] for a memory budget, and load it as a [`Session`]:
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use spillway_engine::{ChatOptions, Message, Model, Options, Role};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! spillway_engine::sandbox!();
//! let model = Model::open("Qwen3.6-35B-A3B-UD-Q4_K_M.gguf")?;
//! let mut options = Options::default();
//! options.memory = Some("4GB".parse()?);
//! let mut session = model.plan(&options)?.load(|_done_bytes, _total_bytes| {})?;
//!
//! let messages = [Message::new(Role::User, "Why is the sky blue?")];
//! let prompt = model.chat_prompt(&messages, &ChatOptions::default())?;
//! let answer = session.generate(&prompt, &model.sampling(), |_| ControlFlow::Continue(()))?;
//! println!("{}", answer.text);
//! # Ok(())
//! # }
//! ```
//!
//! On one back end, the logits are bit-identical at every budget and thread count, and whether a
//! prefix was reused or read afresh.

#![warn(missing_docs)]

mod answer;
mod archive;
mod arena;
mod branches;
mod capacity;
mod choice;
mod conversations;
mod copies;
mod defaults;
mod device;
#[doc(hidden)]
pub mod doctor;
mod draft_head;
mod drafts;
mod error;
mod estimate;
mod filling;
mod fix;
mod generation;
mod governor;
mod infill;
mod machine;
mod model;
mod options;
mod plan;
mod planner;
mod probe;
mod profile;
mod prompt;
mod recovery;
mod rest;
mod runner;
mod sampler;
mod sampling;
mod sandbox;
mod script;
mod sequence;
mod service;
mod session;
mod size;
mod state;
mod stats;
mod tables;
mod transcript;
mod trial;
mod vision;
mod weights;
mod writer;

pub use answer::{Answer, Event, FinishReason, Logprobs};
pub use archive::{clear_state, state_bytes};
pub use choice::Choice;
pub use error::{Error, ErrorKind, Result};
pub use estimate::Estimate;
pub use fix::{Fix, Setting};
pub use infill::Infill;
pub use model::Model;
pub use options::{Backend, Drafts, Options, StateOptions};
pub use plan::Plan;
pub use planner::Item;
pub use profile::{Phase, Phases, Profile};
pub use prompt::Prompt;
pub use sampling::Sampling;
pub use service::{Listener, Progress, Recent, RequestState, Service, Status, Ticket, Work};
pub use session::Session;
pub use size::{Bytes, Size};
pub use spillway_chat::{ChatOptions, Effort, Message, Role, Tool, ToolCall, ToolChoice};
pub use spillway_images::{Error as ImageError, Image};
pub use spillway_ops::{CpuShare, KeyValueBits};
pub use stats::Stats;
pub use vision::VisionOptions;
pub use weights::Weights;

#[doc(hidden)]
pub use spillway_chat::sandbox as __sandbox;
#[doc(hidden)]
pub use trial::enter as __enter_trial;

/// A token's number in the model's vocabulary.
pub type TokenId = u32;
