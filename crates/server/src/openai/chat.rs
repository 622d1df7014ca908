//! `/v1/chat/completions`.

use std::fmt::Write;

use serde_json::{Value, json};
use spillway_engine::{Logprobs, Message, Model};

use super::{Envelope, finish_reason, read_chat_options, read_common, unwrapped};
use crate::content::add_reasoning;
use crate::failure::{Dialect, Failure, Result};
use crate::field::Field;
use crate::reply::{Arguments, Heading, Outcome, Piece, Reply, with_field, write_data};
use crate::request::{Request, role};
use crate::translation::Translation;
use crate::{foreign, logprobs};

pub fn chat(body: &Field, request: &mut Request, heading: Heading) -> Result<Translation> {
    body.get("functions").unsupported("Use `tools`.")?;
    body.get("audio").unsupported("The model writes only text.")?;
    foreign::refuse_texts(body, &["messages", "system", "tools"])?;
    foreign::read_system(body, request)?;
    read_common(body, request)?;
    read_tools(body, request)?;
    read_chat_options(body, request)?;
    request.read_logprobs(body)?;
    body.get("messages").items()?.try_for_each(|message| read_message(&message, request))?;
    if body.get("continue_final_message").flag()? == Some(true) {
        request.continue_if_prefilled();
    } else if body.get("add_generation_prompt").flag()? == Some(false) {
        let expected = "true, unless `continue_final_message` is";
        return Err(body.get("add_generation_prompt").must_be(expected));
    }
    let object = if request.stream { "chat.completion.chunk" } else { "chat.completion" };
    let envelope = Envelope::new(body, &heading, "chatcmpl", object)?;
    Ok(Translation::Ask(Box::new(Chat {
        envelope,
        model: heading.model,
        started: false,
        calls: 0,
        sent_bytes: 0,
    })))
}

/// Ollama's messages have the same shape, under a few other names.
pub fn read_message(fields: &Field, request: &mut Request) -> Result<()> {
    fields.kind()?;
    let mut message = Message::new(role(fields)?, "");
    fields.get("images").items()?.try_for_each(|image| request.add_image(&mut message, &image))?;
    request.add_content(&mut message, &fields.get("content"))?;
    request.add_content(&mut message, &fields.get("refusal"))?;
    let names = ["reasoning_content", "reasoning", "thinking"];
    let reasoning = names.map(|name| fields.get(name)).into_iter().find(Field::is_set);
    add_reasoning(&mut message, reasoning.as_ref().map_or(Ok(""), Field::text_or_empty)?);
    message.tool_call_id = fields.get("tool_call_id").text()?.map(String::from);
    message.name = fields.get("name").or(fields.get("tool_name")).text()?.map(String::from);
    let older_call = Some(fields.get("function_call")).filter(Field::is_set);
    for call in fields.get("tool_calls").items()?.chain(older_call) {
        let function = unwrapped(&call, "function");
        let (name, arguments) = (function.get("name").name()?, function.get("arguments"));
        message.tool_calls.push(request.call(&call.get("id"), name, &arguments)?);
    }
    request.messages.push(message);
    Ok(())
}

/// Tools of other types run on a provider's own machines, and are left out.
pub fn read_tools(body: &Field, request: &mut Request) -> Result<()> {
    for tool in body.get("tools").items()? {
        let function = unwrapped(&tool, "function");
        match tool.kind()? {
            "function" | "" => {
                request
                    .offer(&function, &function.get("parameters").or(tool.get("input_schema")))?;
            }
            "custom" => tool.get("type").unsupported("Use a function, or /v1/responses.")?,
            _ => {}
        }
    }
    Ok(())
}

struct Chat {
    envelope: Envelope,
    model: Model,
    started: bool,
    calls: usize,
    /// Of the arguments of the call that is open.
    sent_bytes: usize,
}

impl Chat {
    fn around(&self, choice: &Value, logprobs: &[Logprobs]) -> String {
        let logprobs = match logprobs {
            [] => "null".into(),
            _ => with_field(
                &json!({"refusal": null}),
                "content",
                logprobs::list(&self.model, logprobs),
            ),
        };
        self.envelope.around(&with_field(choice, "logprobs", logprobs))
    }

    fn write(&self, out: &mut String, delta: Value, logprobs: &[Logprobs]) {
        let choice = json!({"index": 0, "delta": delta, "finish_reason": null});
        write_data(out, self.around(&choice, logprobs));
    }

    fn write_arguments(&mut self, out: &mut String, arguments: &Arguments) {
        let mut call = match self.sent_bytes {
            0 => call_json(arguments),
            _ => json!({"function": {"arguments": arguments.json}}),
        };
        call["index"] = self.calls.into();
        self.sent_bytes += arguments.json.len();
        self.write(out, json!({"tool_calls": [call]}), &[]);
    }
}

fn call_json(call: &Arguments) -> Value {
    let function = json!({"name": call.name, "arguments": call.json});
    json!({"id": call.id, "type": "function", "function": function})
}

impl Reply for Chat {
    fn streams_arguments(&self) -> bool {
        true
    }

    fn open(&mut self, out: &mut String, _prompt_tokens: usize) {
        self.write(out, json!({"role": "assistant", "content": ""}), &[]);
        out.push_str(": queued\n\n");
    }

    fn piece(&mut self, out: &mut String, piece: Piece) {
        match piece {
            Piece::Started { .. } => self.started = true,
            Piece::Prefill { done_tokens, total_tokens } => {
                let _ = write!(out, ": prefill {done_tokens}/{total_tokens}\n\n");
            }
            Piece::Reasoning(text) => self.write(out, json!({"reasoning_content": text}), &[]),
            Piece::Text(text, logprobs) => self.write(out, json!({"content": text}), &logprobs),
            Piece::Arguments(arguments) => self.write_arguments(out, &arguments),
            Piece::Call(call) => {
                self.write_arguments(out, &Arguments::rest(&call, self.sent_bytes));
                (self.calls, self.sent_bytes) = (self.calls + 1, 0);
            }
        }
    }

    fn keep_alive(&mut self, out: &mut String) {
        if !self.started {
            out.push_str(": queued\n\n");
        }
        self.write(out, json!({}), &[]);
    }

    fn finish(&mut self, out: &mut String, outcome: &Outcome) {
        let choice = json!({"index": 0, "delta": {}, "finish_reason": finish_reason(outcome)});
        write_data(out, self.around(&choice, &[]));
        self.envelope.end_stream(out, outcome);
    }

    fn fail(&mut self, out: &mut String, failure: &Failure) {
        write_data(out, failure.json(Dialect::OpenAi));
    }

    fn whole(&mut self, outcome: &Outcome) -> String {
        let has_text = !outcome.text.is_empty() || outcome.calls.is_empty();
        let content = has_text.then_some(&outcome.text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !outcome.reasoning.is_empty() {
            message["reasoning_content"] = outcome.reasoning.as_str().into();
        }
        if !outcome.calls.is_empty() {
            let whole = |call| call_json(&Arguments::rest(call, 0));
            message["tool_calls"] = outcome.calls.iter().map(whole).collect();
        }
        self.envelope.add_usage(outcome);
        let choice =
            json!({"index": 0, "message": message, "finish_reason": finish_reason(outcome)});
        self.around(&choice, &outcome.logprobs)
    }
}
