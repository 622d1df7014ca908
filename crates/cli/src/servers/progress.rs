//! How far a server's requests have got, in words.

use std::fmt;
use std::time::Duration;

use indicatif::HumanDuration;
use serde::Deserialize;
use serde_json::Value;

/// What `/status` says of a [`spillway_engine::Progress`].
#[derive(Deserialize)]
pub struct Progress {
    pub id: u64,
    state: String,
    prompt_tokens: u64,
    cached_tokens: u64,
    read_tokens: u64,
    generated_tokens: u64,
    pub seconds: f64,
    seconds_left: Option<f64>,
}

pub fn requests(status: &Value) -> Vec<Progress> {
    Vec::deserialize(&status["requests"]).unwrap_or_default()
}

impl Progress {
    /// How much of its prompt has been read, while that goes on.
    pub fn percent(&self) -> Option<u64> {
        (self.state == "reading").then(|| 100 * self.read_tokens / self.unreused_tokens().max(1))
    }

    fn unreused_tokens(&self) -> u64 {
        self.prompt_tokens.saturating_sub(self.cached_tokens)
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Some(percent) = self.percent() else {
            return match &*self.state {
                "answering" => {
                    write!(formatter, "answering, {} tokens so far", self.generated_tokens)
                }
                state => write!(formatter, "{state}, with {} tokens of prompt", self.prompt_tokens),
            };
        };
        write!(formatter, "reading, {percent}% of {} tokens", self.unreused_tokens())?;
        let left = self.seconds_left.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        left.map_or(Ok(()), |left| write!(formatter, ", {} left", HumanDuration(left)))
    }
}
