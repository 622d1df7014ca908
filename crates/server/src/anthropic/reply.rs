//! `/v1/messages`: the answer, as content blocks.

use serde_json::{Value, json};

use crate::failure::{Dialect, Failure};
use crate::reply::{Arguments, Ending, Heading, Outcome, Piece, Reply, write_event};
use crate::request::Request;

/// Some clients drop thinking that has no signature. It is never checked.
const SIGNATURE: &str = "c3BpbGx3YXkx";
/// Claude Code gives up on a stream that has had nothing but pings for some minutes. So after this
/// many, an empty delta goes out too, in a block that is opened for it if need be.
const PINGS_FOR_A_DELTA: usize = 6;

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Thinking,
    Text,
    Call,
}

pub struct Blocks {
    /// The message without content.
    message: Value,
    prompt_tokens: usize,
    started: bool,
    /// What the answer most likely begins with.
    first: Block,
    open: Option<Block>,
    /// Of the arguments of a call that is not yet whole.
    sent_bytes: usize,
    index: usize,
    pings: usize,
}

fn write(out: &mut String, event: Value) {
    write_event(out, event["type"].as_str().unwrap_or_default(), &event);
}

fn usage(prompt_tokens: usize, cached_tokens: usize, output_tokens: usize) -> Value {
    json!({
        "input_tokens": prompt_tokens.saturating_sub(cached_tokens), "output_tokens": output_tokens,
        "cache_read_input_tokens": cached_tokens, "cache_creation_input_tokens": 0,
    })
}

fn final_usage(outcome: &Outcome) -> Value {
    usage(outcome.prompt_tokens, outcome.cached_tokens, outcome.output_tokens)
}

fn stop(outcome: &Outcome) -> (&str, Option<&str>) {
    match &outcome.ending {
        Ending::Stop => ("end_turn", None),
        Ending::StopString(text) => ("stop_sequence", Some(text)),
        Ending::Length => ("max_tokens", None),
        Ending::Calls => ("tool_use", None),
    }
}

fn tool_use(id: &str, name: &str, input: &Value) -> Value {
    json!({"type": "tool_use", "id": id, "name": name, "input": input})
}

impl Blocks {
    pub fn new(heading: &Heading, request: &Request) -> Self {
        let message = json!({
            "id": format!("msg_{}", heading.id), "type": "message", "role": "assistant",
            "model": heading.model_name, "content": [], "stop_reason": null, "stop_sequence": null,
        });
        let reasons = heading.model.reasons() && request.options.reasoning == Some(true);
        let first = if reasons { Block::Thinking } else { Block::Text };
        Self {
            message,
            prompt_tokens: 0,
            started: false,
            first,
            open: None,
            sent_bytes: 0,
            index: 0,
            pings: 0,
        }
    }

    /// The first event has the usage, so it waits until the cached tokens are known, if it can.
    fn start(&mut self, out: &mut String, cached_tokens: usize) {
        if !std::mem::replace(&mut self.started, true) {
            self.message["usage"] = usage(self.prompt_tokens, cached_tokens, 0);
            write(out, json!({"type": "message_start", "message": self.message}));
        }
    }

    fn begin(&mut self, out: &mut String, block: Block, empty: Value) {
        self.start(out, 0);
        self.end(out);
        self.open = Some(block);
        write(
            out,
            json!({"type": "content_block_start", "index": self.index, "content_block": empty}),
        );
    }

    fn delta(&mut self, out: &mut String, delta: Value) {
        self.pings = 0;
        write(out, json!({"type": "content_block_delta", "index": self.index, "delta": delta}));
    }

    fn end(&mut self, out: &mut String) {
        let Some(block) = self.open.take() else { return };
        if block == Block::Thinking {
            self.delta(out, json!({"type": "signature_delta", "signature": SIGNATURE}));
        }
        write(out, json!({"type": "content_block_stop", "index": self.index}));
        self.index += 1;
    }

    fn grow(&mut self, out: &mut String, block: Block, text: &str) {
        let (kind, key) = match block {
            Block::Thinking => ("thinking_delta", "thinking"),
            Block::Text => ("text_delta", "text"),
            Block::Call => ("input_json_delta", "partial_json"),
        };
        if self.open != Some(block) {
            let mut empty = json!({"type": key, key: ""});
            if block == Block::Thinking {
                empty["signature"] = "".into();
            }
            self.begin(out, block, empty);
        }
        self.delta(out, json!({"type": kind, key: text}));
    }

    fn grow_call(&mut self, out: &mut String, Arguments { id, name, json }: Arguments) {
        if self.sent_bytes == 0 {
            self.begin(out, Block::Call, tool_use(&id, &name, &json!({})));
        }
        self.sent_bytes += json.len();
        self.grow(out, Block::Call, &json);
    }
}

impl Reply for Blocks {
    fn streams_arguments(&self) -> bool {
        true
    }

    fn open(&mut self, _out: &mut String, prompt_tokens: usize) {
        self.prompt_tokens = prompt_tokens;
    }

    fn piece(&mut self, out: &mut String, piece: Piece) {
        match piece {
            Piece::Started { cached_tokens } => self.start(out, cached_tokens),
            Piece::Prefill { .. } => {}
            Piece::Reasoning(text) => self.grow(out, Block::Thinking, &text),
            Piece::Text(text, _) => self.grow(out, Block::Text, &text),
            Piece::Arguments(arguments) => self.grow_call(out, arguments),
            // It stays open, to take the keep-alives while the next call is being written.
            Piece::Call(call) => {
                self.grow_call(out, Arguments::rest(&call, self.sent_bytes));
                self.sent_bytes = 0;
            }
        }
    }

    fn keep_alive(&mut self, out: &mut String) {
        write(out, json!({"type": "ping"}));
        self.pings += 1;
        if self.pings == PINGS_FOR_A_DELTA {
            self.grow(out, self.open.unwrap_or(self.first), "");
        }
    }

    fn finish(&mut self, out: &mut String, outcome: &Outcome) {
        self.start(out, outcome.cached_tokens);
        // Clients run a call when its block stops, so that of half a call never does.
        if self.sent_bytes == 0 {
            self.end(out);
        }
        let (reason, sequence) = stop(outcome);
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        write(out, json!({"type": "message_delta", "delta": delta, "usage": final_usage(outcome)}));
        write(out, json!({"type": "message_stop"}));
    }

    fn fail(&mut self, out: &mut String, failure: &Failure) {
        write(out, failure.json(Dialect::Anthropic));
    }

    fn whole(&mut self, outcome: &Outcome) -> String {
        let blocks = outcome.pieces().filter_map(|piece| match piece {
            Piece::Reasoning(text) => {
                Some(json!({"type": "thinking", "thinking": text, "signature": SIGNATURE}))
            }
            Piece::Text(text, _) => Some(json!({"type": "text", "text": text})),
            Piece::Call(call) => Some(tool_use(&call.id, &call.name, &call.arguments)),
            Piece::Started { .. } | Piece::Prefill { .. } | Piece::Arguments(_) => None,
        });
        let (reason, sequence) = stop(outcome);
        self.message["content"] = blocks.collect();
        self.message["stop_reason"] = reason.into();
        self.message["stop_sequence"] = sequence.into();
        self.message["usage"] = final_usage(outcome);
        self.message.to_string()
    }
}
