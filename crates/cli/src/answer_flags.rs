//! The flags that shape an answer. For a server they are the defaults of its requests.

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use serde::{Serialize, Serializer};
use spillway_engine::{ChatOptions, Effort, Model, Sampling};
use spillway_server::Defaults;

use crate::usage::Usage;

/// As JSON, they are fields of `/owner/answer`.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize)]
#[command(next_help_heading = "Answers (the defaults are the model's own)")]
pub struct AnswerFlags {
    /// A system message for the conversation
    #[arg(long, value_name = "TEXT")]
    #[serde(skip)]
    pub system: Option<String>,
    /// Ask a reasoning model to answer at once
    #[arg(long, conflicts_with_all = ["reasoning_effort", "reasoning_budget"])]
    no_reasoning: bool,
    /// How long a reasoning model thinks
    #[arg(long, value_name = "EFFORT", value_parser = effort())]
    #[serde(serialize_with = "effort_name")]
    reasoning_effort: Option<Effort>,
    /// End the reasoning after so many tokens, and go on to the answer
    #[arg(long, value_name = "N")]
    reasoning_budget: Option<usize>,
    /// End the answer before this text. Repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = stop())]
    stop: Vec<String>,
    /// End the answer after so many tokens
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = in_range(|sampling| &mut sampling.temperature))]
    temperature: Option<f32>,
    /// Keep so many of the likeliest tokens; 0 is off
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens up to this probability; 1 is off
    #[arg(long, value_name = "P", value_parser = in_range(|sampling| &mut sampling.top_p))]
    top_p: Option<f32>,
    /// Drop tokens under this share of the likeliest; 0 is off
    #[arg(long, value_name = "P", value_parser = in_range(|sampling| &mut sampling.min_p))]
    min_p: Option<f32>,
    /// Divide the logits of tokens in the prompt or the answer; 1 is off
    #[arg(long, value_name = "X", value_parser = in_range(|sampling| &mut sampling.repetition_penalty))]
    repetition_penalty: Option<f32>,
    /// Subtract from the logits of tokens in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = in_range(|sampling| &mut sampling.presence_penalty))]
    presence_penalty: Option<f32>,
    /// The same, for each use
    #[arg(long, value_name = "X", allow_negative_numbers = true, value_parser = in_range(|sampling| &mut sampling.frequency_penalty))]
    frequency_penalty: Option<f32>,
    /// The same seed gives the same answer
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

fn effort() -> impl TypedValueParser<Value = Effort> {
    PossibleValuesParser::new(["low", "medium", "high", "max"]).map(|name| match name.as_str() {
        "low" => Effort::Low,
        "medium" => Effort::Medium,
        "high" => Effort::High,
        _ => Effort::Max,
    })
}

fn effort_name<S: Serializer>(effort: &Option<Effort>, serializer: S) -> Result<S::Ok, S::Error> {
    effort.map(|effort| format!("{effort:?}").to_lowercase()).serialize(serializer)
}

fn in_range(field: fn(&mut Sampling) -> &mut f32) -> impl TypedValueParser<Value = f32> {
    move |text: &str| -> anyhow::Result<f32> {
        let (mut sampling, value) = (Sampling::default(), text.parse()?);
        *field(&mut sampling) = value;
        Ok(sampling.check().map(|()| value)?)
    }
}

fn stop() -> impl TypedValueParser<Value = String> {
    NonEmptyStringValueParser::new().try_map(|text| {
        let mut sampling = Sampling::default();
        sampling.stop = vec![text.clone()];
        sampling.check().map(|()| text)
    })
}

impl AnswerFlags {
    /// What no single value shows, such as too many stop strings.
    pub fn check(&self) -> Result<(), Usage> {
        self.over(Sampling::default()).check().map_err(|error| Usage(error.to_string()))
    }

    pub fn over(&self, mut sampling: Sampling) -> Sampling {
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repetition_penalty =
            self.repetition_penalty.unwrap_or(sampling.repetition_penalty);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(sampling.presence_penalty);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(sampling.frequency_penalty);
        sampling.seed = self.seed;
        sampling.max_tokens = self.max_tokens;
        sampling.stop.extend_from_slice(&self.stop);
        sampling
    }

    pub fn chat_options(&self) -> ChatOptions {
        let mut options = ChatOptions::default();
        options.reasoning = self.no_reasoning.then_some(false);
        (options.effort, options.reasoning_budget) = (self.reasoning_effort, self.reasoning_budget);
        options
    }

    pub fn defaults(&self, model: &Model) -> Defaults {
        let (mut defaults, options) = (Defaults::default(), self.chat_options());
        defaults.sampling = Some(self.over(model.sampling()));
        (defaults.reasoning, defaults.effort) = (options.reasoning, options.effort);
        defaults.reasoning_budget = options.reasoning_budget;
        defaults.system.clone_from(&self.system);
        defaults
    }
}
