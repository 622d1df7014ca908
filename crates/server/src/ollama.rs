//! `/api/chat` and `/api/generate`, which stream a JSON object on each line.

use std::fmt::Write;

use jiff::Timestamp;
use serde_json::{Value, json};
use spillway_engine::{Logprobs, Message, Role, ToolCall};

use crate::failure::{Dialect, Failure, Result};
use crate::field::Field;
use crate::reply::{Ending, Heading, Outcome, Piece, Reply, with_field};
use crate::request::{Raw, Request, any_object};
use crate::translation::Translation;
use crate::{foreign, logprobs, openai};

pub fn chat(body: &Field, request: &mut Request, heading: Heading) -> Result<Translation> {
    foreign::refuse_texts(body, &["messages", "system", "tools"])?;
    if body.get("messages").is_set() {
        foreign::read_system(body, request)?;
    }
    openai::read_tools(body, request)?;
    body.get("messages").items()?.try_for_each(|each| openai::read_message(&each, request))?;
    request.continue_if_prefilled();
    translate(body, request, Lines { heading, is_chat: true, calls: 0 })
}

pub fn generate(body: &Field, request: &mut Request, heading: Heading) -> Result<Translation> {
    body.get("template").unsupported("Use `raw`, with a prompt that is already rendered.")?;
    body.get("context").unsupported("Use /api/chat, with the whole conversation.")?;
    foreign::refuse_texts(body, &["prompt", "system", "images"])?;
    request.one_off = true;
    let images = body.get("images");
    let (system, prompt) =
        (body.get("system").text_or_empty()?, body.get("prompt").text_or_empty()?);
    let suffix = body.get("suffix").text_or_empty()?;
    if !suffix.is_empty() || (body.get("raw").flag()? == Some(true) && !prompt.is_empty()) {
        for field in [body.get("format"), body.get("system"), images] {
            field.unsupported("It needs the chat template, so leave out `raw` and `suffix`.")?;
        }
        request.raw = Some(match suffix {
            "" => Raw::Text(prompt.into()),
            _ => Raw::between(prompt, suffix),
        });
    } else if !prompt.is_empty() || images.is_set() {
        request.messages.extend((!system.is_empty()).then(|| Message::new(Role::System, system)));
        let mut message = Message::new(Role::User, "");
        images.items()?.try_for_each(|image| request.add_image(&mut message, &image))?;
        request.add_content(&mut message, &body.get("prompt"))?;
        request.messages.push(message);
    }
    translate(body, request, Lines { heading, is_chat: false, calls: 0 })
}

fn translate(body: &Field, request: &mut Request, mut lines: Lines) -> Result<Translation> {
    request.unloads = is_zero(body.get("keep_alive").value);
    // An empty request asks Ollama to load the model, or to unload it.
    if request.messages.is_empty() && request.raw.is_none() {
        let mut done = lines.chunk("", "", &[]);
        done["done"] = true.into();
        done["done_reason"] = if request.unloads { "unload" } else { "load" }.into();
        return Ok(if request.unloads {
            Translation::Unload(done)
        } else {
            Translation::Done(done)
        });
    }
    let options = body.section("options")?;
    request.read_sampling(&options)?;
    request.read_max_tokens(&options.get("num_predict"))?;
    request.sampling.max_tokens.take_if(|limit| *limit == 0);
    request.read_logprobs(body)?;
    request.stream = body.get("stream").flag()?.unwrap_or(true);
    match body.get("think") {
        Field { value: &Value::Bool(think), .. } => request.options.reasoning = Some(think),
        effort => request.read_effort(&effort)?,
    }
    let format = body.get("format");
    request.options.schema = match format.value.as_str() {
        Some("") => None,
        Some("json") => Some(any_object()),
        _ => format.schema()?,
    };
    Ok(Translation::Ask(Box::new(lines)))
}

/// A duration is a number of seconds, or text such as `0s` or `1h30m`.
fn is_zero(duration: &Value) -> bool {
    let is_spelled = |text: &str| text.contains('0') && !text.contains(|c| matches!(c, '1'..='9'));
    duration.as_f64() == Some(0.0) || duration.as_str().is_some_and(is_spelled)
}

struct Lines {
    heading: Heading,
    is_chat: bool,
    calls: usize,
}

impl Lines {
    fn chunk(&mut self, reasoning: &str, text: &str, calls: &[ToolCall]) -> Value {
        let mut chunk = json!({
            "model": self.heading.model_name, "created_at": Timestamp::now().to_string(), "done": false,
        });
        let message = if self.is_chat {
            chunk["message"] = json!({"role": "assistant", "content": text});
            &mut chunk["message"]
        } else {
            chunk["response"] = text.into();
            &mut chunk
        };
        if !reasoning.is_empty() {
            message["thinking"] = reasoning.into();
        }
        if !calls.is_empty() {
            let call = |(call, index): (&ToolCall, usize)| json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}});
            message["tool_calls"] = calls.iter().zip(self.calls..).map(call).collect();
            self.calls += calls.len();
        }
        chunk
    }

    fn line(&self, chunk: &Value, logprobs: &[Logprobs]) -> String {
        match logprobs {
            [] => format!("{chunk}\n"),
            _ => {
                with_field(chunk, "logprobs", logprobs::list(&self.heading.model, logprobs)) + "\n"
            }
        }
    }

    fn done(&self, mut chunk: Value, outcome: &Outcome) -> Value {
        let nanoseconds = |tokens: usize, per_second: f64| {
            if per_second > 0.0 { (tokens as f64 / per_second * 1e9) as u64 } else { 0 }
        };
        let read_tokens = outcome.prompt_tokens - outcome.cached_tokens;
        let total = Timestamp::now().duration_since(self.heading.created).as_nanos().max(0) as u64;
        chunk["done"] = true.into();
        chunk["done_reason"] =
            if outcome.ending == Ending::Length { "length" } else { "stop" }.into();
        for (name, value) in [
            ("total_duration", total),
            ("load_duration", 0),
            ("prompt_eval_count", outcome.prompt_tokens as u64),
            ("prompt_eval_cached_count", outcome.cached_tokens as u64),
            ("prompt_eval_duration", nanoseconds(read_tokens, outcome.prefill_tokens_per_second)),
            ("eval_count", outcome.output_tokens as u64),
            ("eval_duration", nanoseconds(outcome.output_tokens, outcome.decode_tokens_per_second)),
        ] {
            chunk[name] = value.into();
        }
        chunk
    }
}

impl Reply for Lines {
    fn stream_type(&self) -> &'static str {
        "application/x-ndjson; charset=utf-8"
    }

    fn open(&mut self, _out: &mut String, _prompt_tokens: usize) {}

    fn piece(&mut self, out: &mut String, piece: Piece) {
        let (chunk, logprobs) = match piece {
            Piece::Reasoning(text) => (self.chunk(&text, "", &[]), Vec::new()),
            Piece::Text(text, logprobs) => (self.chunk("", &text, &[]), logprobs),
            Piece::Call(call) => (self.chunk("", "", &[call]), Vec::new()),
            // Here arguments are an object, which cannot come in pieces.
            Piece::Started { .. } | Piece::Prefill { .. } | Piece::Arguments(_) => return,
        };
        *out += &self.line(&chunk, &logprobs);
    }

    fn keep_alive(&mut self, out: &mut String) {
        self.piece(out, Piece::Text(String::new(), Vec::new()));
    }

    fn finish(&mut self, out: &mut String, outcome: &Outcome) {
        let chunk = self.chunk("", "", &[]);
        *out += &self.line(&self.done(chunk, outcome), &[]);
    }

    fn fail(&mut self, out: &mut String, failure: &Failure) {
        let _ = writeln!(out, "{}", failure.json(Dialect::Ollama));
    }

    fn whole(&mut self, outcome: &Outcome) -> String {
        let chunk = self.chunk(&outcome.reasoning, &outcome.text, &outcome.calls);
        self.line(&self.done(chunk, outcome), &outcome.logprobs)
    }
}
