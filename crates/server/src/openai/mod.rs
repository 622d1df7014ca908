//! OpenAI's three dialects, and what they share. Chat completions put a tool's or a format's fields
//! one level deeper than responses do; either is accepted in both.

mod chat;
mod completions;
mod responses;

use serde_json::{Value, json};
use spillway_engine::ToolChoice;

pub use self::chat::{chat, read_message, read_tools};
pub use self::completions::completions;
pub use self::responses::{Store, is_codex, responses};
use crate::failure::Result;
use crate::field::Field;
use crate::reply::{Ending, Heading, Outcome, write_data};
use crate::request::{Request, any_object};

/// The fields of `field`, which may be wrapped in an object named after its type.
fn unwrapped<'a>(field: &Field<'a>, kind: &str) -> Field<'a> {
    field.get(kind).or(field.clone())
}

pub fn read_common(body: &Field, request: &mut Request) -> Result<()> {
    for several in [body.get("n"), body.get("best_of")] {
        if several.count()?.is_some_and(|answers| answers != 1) {
            return Err(several.must_be("1. Send a request for each answer"));
        }
    }
    request.read_sampling(body)?;
    request.stream = body.get("stream").flag()?.unwrap_or(false);
    let limit = body.get("max_completion_tokens").or(body.get("max_output_tokens"));
    request.read_max_tokens(&limit.or(body.get("max_tokens")).or(body.get("n_predict")))?;
    let biases = body.get("logit_bias");
    for token in biases.object()?.into_iter().flat_map(|biases| biases.keys()) {
        let id = token.parse().map_err(|_| biases.must_be("an object whose keys are token ids"))?;
        request.sampling.logit_bias.push((id, biases.get(token).number()?.unwrap_or(0.0)));
    }
    Ok(())
}

/// What the two conversational dialects have besides. The tools have been read.
fn read_chat_options(body: &Field, request: &mut Request) -> Result<()> {
    let reasoning = body.section("reasoning")?;
    request.read_effort(&body.get("reasoning_effort").or(reasoning.get("effort")))?;
    let options = &mut request.options;
    options.reasoning_budget =
        body.get("reasoning_budget").or(reasoning.get("max_tokens")).limit()?;
    options.variables = body.get("chat_template_kwargs").object()?.cloned().unwrap_or_default();
    options.single_call = body.get("parallel_tool_calls").flag()? == Some(false);

    let format = body.section("text")?.section("format")?.or(body.section("response_format")?);
    options.schema = format_schema(&format)?;
    read_tool_choice(&body.get("tool_choice"), request)
}

/// The schema that a `response_format` asks for.
pub fn format_schema(format: &Field) -> Result<Option<Value>> {
    let schema = unwrapped(format, "json_schema").get("schema").or(format.get("schema"));
    match format.get("type").text_or_empty()? {
        "" => schema.schema(),
        "text" => Ok(None),
        "json_object" => Ok(schema.schema()?.or_else(|| Some(any_object()))),
        "json_schema" => schema.required()?.schema(),
        _ => Err(format.get("type").must_be("text, json_object or json_schema")),
    }
}

fn read_tool_choice(choice: &Field, request: &mut Request) -> Result<()> {
    let mode = match choice.value {
        Value::Object(_) => choice.kind()?,
        _ => choice.text_or_empty()?,
    };
    request.options.tool_choice = match mode {
        "" | "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "required" => ToolChoice::Required,
        "function" | "custom" => ToolChoice::Named(responses::full_name(&unwrapped(choice, mode))?),
        "allowed_tools" => {
            let allowed = unwrapped(choice, mode);
            let tools = allowed.get("tools").items()?;
            let names: Vec<_> = tools
                .flat_map(|tool| responses::full_name(&unwrapped(&tool, "function")))
                .collect();
            request.options.tools.retain(|tool| names.contains(&tool.name));
            return read_tool_choice(&allowed.get("mode"), request);
        }
        _ => return Err(choice.must_be("auto, none, required or a function")),
    };
    Ok(())
}

fn finish_reason(outcome: &Outcome) -> &'static str {
    match outcome.ending {
        Ending::Stop | Ending::StopString(_) => "stop",
        Ending::Length => "length",
        Ending::Calls => "tool_calls",
    }
}

/// What surrounds the choice of a chat or text completion.
struct Envelope {
    fields: Value,
    streams_usage: bool,
}

impl Envelope {
    fn new(body: &Field, heading: &Heading, id_prefix: &str, object: &str) -> Result<Self> {
        let streams_usage =
            body.section("stream_options")?.get("include_usage").flag()? == Some(true);
        let fields = json!({
            "id": format!("{id_prefix}-{}", heading.id), "object": object,
            "created": heading.created.as_second(), "model": heading.model_name,
        });
        Ok(Self { fields, streams_usage })
    }

    fn around(&self, choice: &str) -> String {
        crate::reply::with_field(&self.fields, "choices", format_args!("[{choice}]"))
    }

    fn add_usage(&mut self, outcome: &Outcome) {
        self.fields["usage"] = json!({
            "prompt_tokens": outcome.prompt_tokens,
            "completion_tokens": outcome.output_tokens,
            "total_tokens": outcome.prompt_tokens + outcome.output_tokens,
            "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
        });
        self.fields["timings"] = json!({
            "prefill_tokens_per_second": outcome.prefill_tokens_per_second,
            "decode_tokens_per_second": outcome.decode_tokens_per_second,
        });
    }

    fn end_stream(&mut self, out: &mut String, outcome: &Outcome) {
        if self.streams_usage {
            self.add_usage(outcome);
            write_data(out, self.around(""));
        }
        write_data(out, "[DONE]");
    }
}
