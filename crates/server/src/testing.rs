//! What the unit tests share.

use serde_json::json;
use spillway_engine::ToolCall;

use crate::reply::{Ending, Outcome};

/// An answer with every kind of part.
pub fn outcome() -> Outcome {
    Outcome {
        reasoning: "Two places.".into(),
        text: "I will look.".into(),
        logprobs: Vec::new(),
        calls: vec![
            ToolCall::new("call_1", "weather", json!({"city": "Oslo"})),
            ToolCall::new("call_2", "weather", json!({"city": "Åre"})),
        ],
        ending: Ending::Calls,
        prompt_tokens: 100,
        cached_tokens: 70,
        output_tokens: 20,
        reasoning_tokens: 5,
        prefill_tokens_per_second: 30.0,
        decode_tokens_per_second: 10.0,
    }
}
