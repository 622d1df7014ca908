//! `/v1/responses`: the answer, as items that open, grow and close.

use serde_json::{Value, json};
use spillway_engine::{Logprobs, ToolCall, ToolChoice};

use super::call::CallItem;
use super::codex::Purpose;
use super::disguise::Disguises;
use super::sealed::seal;
use super::store::Record;
use crate::failure::{Dialect, Failure, Kind};
use crate::logprobs;
use crate::reply::{Arguments, Ending, Heading, Outcome, Piece, Reply, with_field, write_event};
use crate::request::Request;

pub struct Response {
    heading: Heading,
    /// All of the response but its output.
    fields: Value,
    disguises: Disguises,
    seals: bool,
    purpose: Option<Purpose>,
    /// The closed items, as JSON.
    output: Vec<String>,
    open: Option<Open>,
    call: Option<CallItem>,
    /// Absent if the response is not to be stored.
    record: Option<Record>,
    /// The next event's number. None if there is no stream.
    sequence: Option<usize>,
}

/// An item whose text is still growing.
struct Open {
    is_reasoning: bool,
    text: String,
    logprobs: Vec<Logprobs>,
}

impl Response {
    pub fn new(
        heading: Heading,
        request: &Request,
        disguises: Disguises,
        seals: bool,
        purpose: Option<Purpose>,
        record: Option<Record>,
        previous: Option<&str>,
    ) -> Self {
        let tool_choice = match &request.options.tool_choice {
            ToolChoice::None => json!("none"),
            ToolChoice::Required => json!("required"),
            ToolChoice::Named(name) => json!({"type": "function", "name": name}),
            _ => json!("auto"),
        };
        // The tools are not echoed: they would be held, and sent with every keep-alive.
        let fields = json!({
            "id": format!("resp_{}", heading.id), "object": "response", "status": "in_progress",
            "created_at": heading.created.as_second(), "model": heading.model_name,
            "error": null, "incomplete_details": null, "usage": null, "store": record.is_some(),
            "previous_response_id": previous,
            "max_output_tokens": request.sampling.max_tokens, "tools": [],
            "tool_choice": tool_choice, "parallel_tool_calls": !request.options.single_call,
        });
        let sequence = request.stream.then_some(0);
        Self {
            heading,
            fields,
            disguises,
            seals,
            purpose,
            output: Vec::new(),
            open: None,
            call: None,
            record,
            sequence,
        }
    }

    /// Writes an event with `fields`, and with `json` under `key`.
    fn write(&mut self, out: &mut String, name: &str, mut fields: Value, key: &str, json: &str) {
        let Some(sequence) = &mut self.sequence else { return };
        let name = format!("response.{name}");
        fields["type"] = name.as_str().into();
        fields["sequence_number"] = (*sequence).into();
        *sequence += 1;
        write_event(out, &name, with_field(&fields, key, json));
    }

    fn json(&self) -> String {
        with_field(&self.fields, "output", format_args!("[{}]", self.output.join(",")))
    }

    fn write_response(&mut self, out: &mut String, name: &str) {
        self.write(out, name, json!({}), "response", &self.json());
    }

    fn write_item(&mut self, out: &mut String, name: &str, item: &str) {
        self.write(out, name, json!({"output_index": self.output.len()}), "item", item);
    }

    fn end_item(&mut self, out: &mut String, item: String) {
        self.write_item(out, "output_item.done", &item);
        self.output.push(item);
    }

    fn item_id(&self, prefix: &str) -> String {
        format!("{prefix}_{}{}", self.heading.id, self.output.len())
    }

    /// The open item, without its content.
    fn item(&self, is_reasoning: bool, status: &str) -> Value {
        match is_reasoning {
            true => {
                json!({"id": self.item_id("rs"), "type": "reasoning", "summary": [], "status": status})
            }
            false => {
                json!({"id": self.item_id("msg"), "type": "message", "role": "assistant", "status": status})
            }
        }
    }

    /// Where the open item's text is.
    fn place(&self, is_reasoning: bool) -> Value {
        let id = self.item_id(if is_reasoning { "rs" } else { "msg" });
        json!({"item_id": id, "output_index": self.output.len(), "content_index": 0})
    }

    fn part(&self, open: &Open) -> String {
        if open.is_reasoning {
            return json!({"type": "reasoning_text", "text": open.text}).to_string();
        }
        let part = json!({"type": "output_text", "text": open.text, "annotations": []});
        with_field(&part, "logprobs", logprobs::list(&self.heading.model, &open.logprobs))
    }

    /// Writes the `delta` or `done` event of a text.
    fn write_text(&mut self, out: &mut String, stage: &str, key: &str, text: &Open) {
        let mut fields = self.place(text.is_reasoning);
        if text.is_reasoning {
            let json = json!(text.text).to_string();
            return self.write(out, &format!("reasoning_text.{stage}"), fields, key, &json);
        }
        fields[key] = text.text.as_str().into();
        let logprobs = logprobs::list(&self.heading.model, &text.logprobs);
        self.write(out, &format!("output_text.{stage}"), fields, "logprobs", &logprobs);
    }

    fn grow(&mut self, out: &mut String, more: Open) {
        let is_reasoning = more.is_reasoning;
        let mut open =
            self.open.take_if(|open| open.is_reasoning == is_reasoning).unwrap_or_else(|| {
                self.close(out, "completed");
                let empty = Open { is_reasoning, text: String::new(), logprobs: Vec::new() };
                let item = with_field(&self.item(is_reasoning, "in_progress"), "content", "[]");
                self.write_item(out, "output_item.added", &item);
                self.write(
                    out,
                    "content_part.added",
                    self.place(is_reasoning),
                    "part",
                    &self.part(&empty),
                );
                empty
            });
        self.write_text(out, "delta", "delta", &more);
        open.text += &more.text;
        open.logprobs.extend(more.logprobs);
        self.open = Some(open);
    }

    fn close(&mut self, out: &mut String, status: &str) {
        let Some(open) = self.open.take() else { return };
        self.write_text(out, "done", "text", &open);
        let (part, mut item) = (self.part(&open), self.item(open.is_reasoning, status));
        self.write(out, "content_part.done", self.place(open.is_reasoning), "part", &part);
        if open.is_reasoning && self.seals {
            item["encrypted_content"] = seal(&open.text).into();
        }
        self.end_item(out, with_field(&item, "content", format_args!("[{part}]")));
    }

    /// The call that is open, or else a new one.
    fn take_call(&mut self, out: &mut String, id: &str, name: &str) -> CallItem {
        self.call.take().unwrap_or_else(|| {
            self.close(out, "completed");
            let call = CallItem::new(id, name, self.disguises.get(name), |kind| self.item_id(kind));
            self.write_item(out, "output_item.added", &with_field(&call.fields, call.key, "\"\""));
            call
        })
    }

    /// Writes the `delta` or `done` event of a call's text.
    fn write_call(
        &mut self,
        out: &mut String,
        call: &CallItem,
        stage: &str,
        key: &str,
        text: &Value,
    ) {
        let place = json!({"item_id": call.fields["id"], "output_index": self.output.len()});
        self.write(out, &format!("{}.{stage}", call.event), place, key, &text.to_string());
    }

    /// A call that never ends is not in the response, and has no `done` event for a client to act on.
    fn grow_call(&mut self, out: &mut String, more: &Arguments) {
        let mut call = self.take_call(out, &more.id, &more.name);
        let delta = json!(call.grow(more));
        self.write_call(out, &call, "delta", "delta", &delta);
        self.call = Some(call);
    }

    fn end_call(&mut self, out: &mut String, whole: &ToolCall) {
        let mut call = self.take_call(out, &whole.id, &whole.name);
        let (delta, text) = (json!(call.complete(whole)), json!(call.text));
        self.write_call(out, &call, "delta", "delta", &delta);
        self.write_call(out, &call, "done", call.key, &text);
        self.end_item(out, with_field(&call.fields, call.key, text));
    }

    /// Returns the status.
    fn conclude(&mut self, out: &mut String, outcome: &Outcome) -> &'static str {
        let status = if outcome.ending == Ending::Length { "incomplete" } else { "completed" };
        self.close(out, status);
        self.fields["status"] = status.into();
        if outcome.ending == Ending::Length {
            self.fields["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        let Outcome { prompt_tokens, cached_tokens, output_tokens, reasoning_tokens, .. } =
            *outcome;
        self.fields["usage"] = usage(prompt_tokens, cached_tokens, output_tokens, reasoning_tokens);
        if let Some(record) = self.record.take() {
            record.keep(&self.heading.id, outcome, &self.fields, &self.output);
        }
        status
    }

    /// Ends a response with no output, the prompt's size, and the word that the turn goes on.
    fn ask_to_compact(&mut self, out: &mut String, failure: &Failure) {
        let tokens = match failure.kind {
            Kind::TooLong { tokens, .. } => tokens,
            _ => self.heading.model.maximum_context(),
        };
        self.fields["status"] = "completed".into();
        self.fields["end_turn"] = false.into();
        self.fields["usage"] = usage(tokens, 0, 0, 0);
        self.write_response(out, "completed");
    }
}

fn usage(
    input_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    reasoning_tokens: usize,
) -> Value {
    json!({
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": input_tokens + output_tokens,
    })
}

impl Reply for Response {
    fn streams_arguments(&self) -> bool {
        true
    }

    fn accept(&mut self) {
        self.record.iter_mut().for_each(Record::keep_input);
    }

    fn open(&mut self, out: &mut String, _prompt_tokens: usize) {
        self.purpose.iter().for_each(Purpose::accept);
        self.write_response(out, "created");
        self.keep_alive(out);
    }

    fn piece(&mut self, out: &mut String, piece: Piece) {
        match piece {
            Piece::Reasoning(text) => {
                self.grow(out, Open { is_reasoning: true, text, logprobs: Vec::new() })
            }
            Piece::Text(text, logprobs) => {
                self.grow(out, Open { is_reasoning: false, text, logprobs })
            }
            Piece::Arguments(more) => self.grow_call(out, &more),
            Piece::Call(call) => self.end_call(out, &call),
            Piece::Started { .. } | Piece::Prefill { .. } => {}
        }
    }

    /// Codex's idle timer counts events, not comments.
    fn keep_alive(&mut self, out: &mut String) {
        self.write_response(out, "in_progress");
    }

    fn finish(&mut self, out: &mut String, outcome: &Outcome) {
        // On `incomplete`, Codex would give up, and later try the same history again.
        if outcome.ending == Ending::Length
            && self.fields["max_output_tokens"].is_null()
            && self.purpose.as_ref().is_some_and(Purpose::is_compaction)
        {
            return self.fail(out, &Failure::new(Kind::ContextFull, "the summary has no room."));
        }
        let status = self.conclude(out, outcome);
        self.write_response(out, status);
    }

    fn fail(&mut self, out: &mut String, failure: &Failure) {
        // Codex retries every other code.
        let code = match failure.kind {
            _ if failure.is_overflow() => "context_length_exceeded",
            Kind::Invalid => "invalid_prompt",
            _ => "server_error",
        };
        self.fields["status"] = "failed".into();
        self.fields["error"] = json!({"code": code, "message": failure.wording(Dialect::OpenAi)});
        self.write_response(out, "failed");
    }

    /// A status cannot carry a usage, and older versions of Codex take 400 for the end.
    fn refusal(&mut self, failure: &Failure) -> Option<String> {
        (self.sequence.is_some() && failure.is_overflow()).then(|| {
            let mut out = String::new();
            self.write_response(&mut out, "created");
            match self.purpose.as_ref().is_some_and(Purpose::tell_to_compact) {
                true => self.ask_to_compact(&mut out, failure),
                false => self.fail(&mut out, failure),
            }
            out
        })
    }

    fn whole(&mut self, outcome: &Outcome) -> String {
        let no_events = &mut String::new();
        outcome.pieces().for_each(|piece| self.piece(no_events, piece));
        self.conclude(no_events, outcome);
        self.json()
    }
}
