//! `/infill`: fill-in-the-middle as llama.cpp serves it, for its editor plugins.

use std::time::Instant;

use serde_json::{Value, json};
use spillway_engine::Infill;

use crate::failure::{Dialect, Failure, Result};
use crate::field::Field;
use crate::reply::{Ending, Heading, Outcome, Piece, Reply, write_data};
use crate::request::{Raw, Request};
use crate::translation::Translation;
use crate::{foreign, openai};

pub fn infill(body: &Field, request: &mut Request, heading: Heading) -> Result<Translation> {
    foreign::refuse_texts(body, &["input_prefix", "prompt"])?;
    body.get("suffix").unsupported("On this route, put it in `input_suffix`.")?;
    openai::read_common(body, request)?;
    let text = |field: Field| field.text_or_empty().map(String::from);
    let file = |file: Field| {
        let name = file.get("filename").text()?.unwrap_or("tmp");
        Ok((name.into(), text(file.get("text").required()?)?))
    };
    let mut infill = Infill::default();
    (infill.prefix, infill.suffix) =
        (text(body.get("input_prefix"))?, text(body.get("input_suffix"))?);
    infill.line = text(body.get("prompt"))?;
    infill.files = Some(body.get("input_extra").items()?.map(file).collect::<Result<_>>()?);
    request.raw = Some(Raw::Infill(infill));
    request.is_watched = true;
    Ok(Translation::Ask(Box::new(Middle {
        model_name: heading.model_name,
        least_indent: body.get("n_indent").count()?.unwrap_or(0),
        most_milliseconds: body.get("t_max_predict_ms").limit()?.filter(|&limit| limit > 0),
        started: None,
        text: String::new(),
        indent: None,
        has_enough: false,
    })))
}

struct Middle {
    model_name: String,
    /// A later line with less indentation has left the block, and ends the answer.
    least_indent: usize,
    /// Once this long has passed since the first text, so does the end of a line.
    most_milliseconds: Option<usize>,
    started: Option<Instant>,
    text: String,
    /// The length of the last line, while it is blank and is not the first.
    indent: Option<usize>,
    has_enough: bool,
}

impl Middle {
    fn push(&mut self, character: char) {
        let is_blank = matches!(character, ' ' | '\t');
        self.has_enough |= !is_blank && self.indent.is_some_and(|it| it < self.least_indent);
        if self.has_enough {
            return;
        }
        self.text.push(character);
        self.indent = self.indent.filter(|_| is_blank).map(|indent| indent + 1);
        let started = *self.started.get_or_insert_with(Instant::now);
        if character == '\n' {
            let is_late = |limit| started.elapsed().as_millis() > limit as u128;
            (self.indent, self.has_enough) = (Some(0), self.most_milliseconds.is_some_and(is_late));
        }
    }

    fn last(&self, text: &str, outcome: &Outcome) -> Value {
        let (stop_type, word) = match &outcome.ending {
            _ if self.has_enough => ("limit", ""),
            Ending::StopString(word) => ("word", word.as_str()),
            Ending::Length => ("limit", ""),
            Ending::Stop | Ending::Calls => ("eos", ""),
        };
        let mut timings = json!({"cache_n": outcome.cached_tokens});
        for (phase, tokens, per_second) in [
            (
                "prompt",
                outcome.prompt_tokens - outcome.cached_tokens,
                outcome.prefill_tokens_per_second,
            ),
            ("predicted", outcome.output_tokens, outcome.decode_tokens_per_second),
        ] {
            let milliseconds =
                if per_second > 0.0 { 1e3 * tokens as f64 / per_second } else { 0.0 };
            timings[format!("{phase}_n")] = tokens.into();
            timings[format!("{phase}_ms")] = milliseconds.into();
            timings[format!("{phase}_per_second")] = per_second.into();
        }
        json!({
            "content": text, "stop": true, "stop_type": stop_type, "stopping_word": word,
            "model": self.model_name, "truncated": false, "generation_settings": {},
            "timings": timings,
            "tokens_evaluated": outcome.prompt_tokens, "tokens_predicted": outcome.output_tokens,
            "tokens_cached": outcome.prompt_tokens + outcome.output_tokens,
        })
    }
}

impl Reply for Middle {
    fn open(&mut self, _out: &mut String, _prompt_tokens: usize) {}

    fn piece(&mut self, out: &mut String, piece: Piece) {
        if let Piece::Text(text, _) = piece {
            let start = self.text.len();
            text.chars().for_each(|character| self.push(character));
            write_data(out, json!({"content": self.text[start..], "stop": false}));
        }
    }

    fn has_enough(&self) -> bool {
        self.has_enough
    }

    fn keep_alive(&mut self, out: &mut String) {
        self.piece(out, Piece::Text(String::new(), Vec::new()));
    }

    fn finish(&mut self, out: &mut String, outcome: &Outcome) {
        write_data(out, self.last("", outcome));
    }

    fn fail(&mut self, out: &mut String, failure: &Failure) {
        write_data(out, failure.json(Dialect::OpenAi));
    }

    fn whole(&mut self, outcome: &Outcome) -> String {
        self.last(&self.text, outcome).to_string()
    }
}
