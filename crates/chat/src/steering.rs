//! Holding an answer to its budget, its schema and its choice of tool.
//!
//! Fixed text is written for the model, and the rest follows a series of small grammars. A call
//! has one for its name and another for its arguments, so only the called tool's schema is compiled.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::{Value, json};
use spillway_tokenizer::{TokenId, Tokenizer};

use crate::grammar::Lark;
use crate::matcher::{Matcher, try_apart};
use crate::parser::Parser;
use crate::syntax::{Notation, Several, Syntax};
use crate::{Error, Grammars, Turn, schema};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Free,
    /// What was asked for comes after the reasoning.
    Waiting,
    /// Text under the schema, or the opening of a call.
    Answer,
    /// Holds the text before the name.
    Name(&'static str),
    Arguments,
    /// The opening of a call, or once there has been one, the end.
    Next,
    Done,
}

pub(crate) struct Steering {
    turn: Turn,
    grammars: Arc<Grammars>,
    stage: Stage,
    forced: VecDeque<TokenId>,
    /// It takes over when the forced tokens have run out.
    matcher: Option<Matcher>,
    banned: Option<TokenId>,
    /// The start of a spelled opening, which is ordinary text anywhere but in the first token.
    banned_first: Option<TokenId>,
    /// Tokens that end the answer, besides the stop tokens.
    turn_ends: Vec<TokenId>,
    /// A tool's name and what is enforced of its schema, which took some trials to find.
    last_call: Option<(String, Value)>,
    was_in_call: bool,
    was_cut_short: bool,
}

impl Steering {
    pub fn new(
        turn: &Turn,
        grammars: Arc<Grammars>,
        tokenizer: &Tokenizer,
        parser: &Parser,
    ) -> Result<Self, Error> {
        let syntax = turn.syntax;
        let spelled_open = syntax.calls.spelled_open.filter(|_| turn.must_not_call);
        let others = syntax.channels.iter().flat_map(|channels| channels.others);
        let mut steering = Self {
            turn: turn.clone(),
            grammars,
            stage: Stage::Free,
            forced: VecDeque::new(),
            matcher: None,
            banned: syntax.calls.opening_token(tokenizer).filter(|_| turn.must_not_call),
            banned_first: spelled_open.and_then(|open| tokenizer.encode(open).first().copied()),
            turn_ends: others.filter_map(|spelling| tokenizer.token(spelling)).collect(),
            last_call: None,
            was_in_call: false,
            was_cut_short: false,
        };
        steering.force(tokenizer, &[turn.header]);
        if turn.must_call
            || turn.grammar.is_some()
            || (turn.must_not_call && syntax.channels.is_some() && turn.will_reason)
        {
            steering.stage = Stage::Waiting;
            if turn.will_reason {
                steering.force(tokenizer, &[syntax.reasoning.open, syntax.reasoning.padding]);
            } else if !parser.is_reasoning() {
                steering.begin_answer(tokenizer)?;
            }
        }
        Ok(steering)
    }

    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    /// Whether the text is known to be JSON, in which a call's tag is part of a string.
    pub fn is_in_schema(&self, tokenizer: &Tokenizer) -> bool {
        let Syntax { calls, channels, .. } = self.turn.syntax;
        let matcher = self.matcher.as_ref().filter(|_| self.stage == Stage::Answer);
        matcher.is_some_and(|matcher| match channels {
            Some(channels) => matcher.has_spelled(tokenizer, channels.text),
            None => !matcher.may_spell(tokenizer, &[calls.before, calls.open].concat()),
        })
    }

    pub fn has_grammar(&self) -> bool {
        self.matcher.is_some()
    }

    /// The next token, or `None` if the model ends the answer.
    pub fn draw(
        &mut self,
        tokenizer: &Tokenizer,
        logits: &mut [f32],
        sample: &mut dyn FnMut(&mut [f32]) -> TokenId,
    ) -> Result<Option<TokenId>, Error> {
        if let Some(token) = self.forced.pop_front() {
            return Ok(Some(token));
        }
        for token in self.banned.into_iter().chain(self.banned_first.take()) {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        if self.stage == Stage::Answer && self.turn.syntax.channels.is_some() {
            self.lend_message_end(tokenizer, logits);
        }
        if let Some(matcher) = &mut self.matcher {
            matcher.mask(&self.grammars, tokenizer, logits)?;
        }
        let token = sample(logits);
        if tokenizer.stop_tokens().contains(&token) || self.turn_ends.contains(&token) {
            if self.stage == Stage::Waiting && !self.was_in_call {
                self.close_reasoning(tokenizer);
            }
            return Ok(self.forced.pop_front());
        }
        if let Some(matcher) = &mut self.matcher {
            matcher.push(&self.grammars, tokenizer, token)?;
        }
        Ok(Some(token))
    }

    /// A schema's text ends only at a stop token, where the model would first end its message.
    /// Without that token's logit, a number would go on and on.
    fn lend_message_end(&self, tokenizer: &Tokenizer, logits: &mut [f32]) {
        let end = tokenizer.token(self.turn.syntax.reasoning.close);
        if let Some(&lent) = end.and_then(|end| logits.get(end as usize))
            && let Some(stop) = tokenizer.stop_tokens().first()
            && let Some(logit) = logits.get_mut(*stop as usize)
        {
            *logit = logit.max(lent);
        }
    }

    /// Moves on, after the parser has read the last token.
    pub fn advance(
        &mut self,
        tokenizer: &Tokenizer,
        parser: &Parser,
        may_cut: impl Fn(usize) -> bool,
    ) -> Result<(), Error> {
        let was_in_call = std::mem::replace(&mut self.was_in_call, parser.open_call().is_some());
        if !self.forced.is_empty() {
            return Ok(());
        }
        if self.matcher.is_some() {
            // The tag that ends a name may be all that its arguments' grammar allows.
            while let Some(text) = self.matcher.as_ref().and_then(|it| it.whole_text(tokenizer)) {
                self.next_grammar(tokenizer, &String::from_utf8_lossy(&text))?;
            }
            return Ok(());
        }
        match parser.open_call() {
            Some((name, body)) if self.turn.guides_calls && !was_in_call => {
                self.join_call(tokenizer, name, body)
            }
            Some(_) => {}
            None if parser.is_reasoning() && self.turn.budget_tokens.is_some_and(may_cut) => {
                self.close_reasoning(tokenizer)
            }
            None if parser.is_reasoning() => {}
            None if self.stage == Stage::Waiting => {
                self.force(tokenizer, &[self.turn.syntax.reasoning.bridge]);
                self.begin_answer(tokenizer)?;
            }
            None => {}
        }
        Ok(())
    }

    fn close_reasoning(&mut self, tokenizer: &Tokenizer) {
        let reasoning = &self.turn.syntax.reasoning;
        self.force(tokenizer, &[reasoning.padding, reasoning.close]);
        if self.stage == Stage::Free {
            self.force(tokenizer, &[reasoning.bridge]);
            // A model with channels could go back to reasoning for ever.
            if std::mem::replace(&mut self.was_cut_short, true) || self.turn.tools.is_empty() {
                self.begin_text(tokenizer);
            }
        }
    }

    fn begin_answer(&mut self, tokenizer: &Tokenizer) -> Result<(), Error> {
        let calls = &self.turn.syntax.calls;
        if let Some(grammar) = &self.turn.grammar {
            self.follow(tokenizer, Stage::Answer, grammar.to_string())
        } else if self.turn.must_call && calls.notation == Notation::Addressed {
            let lark = Lark::new(tokenizer);
            let start = calls.opening(&lark, calls.before, &self.turn.tools);
            self.follow(tokenizer, Stage::Next, lark.finish(&start))
        } else if self.turn.must_call {
            self.force(tokenizer, &[calls.before, calls.open]);
            self.begin_name(tokenizer, calls.before_name)
        } else {
            self.begin_text(tokenizer);
            Ok(())
        }
    }

    fn begin_text(&mut self, tokenizer: &Tokenizer) {
        self.stage = Stage::Free;
        if let Some(channels) = &self.turn.syntax.channels {
            self.force(tokenizer, &[channels.text]);
        }
    }

    /// Guides a call that the model opened by itself, unless it has already gone its own way.
    fn join_call(&mut self, tokenizer: &Tokenizer, name: Option<&str>, body: &str) {
        let stage = self.stage;
        let begun = match name {
            Some(name) => self.begin_arguments(tokenizer, name, ""),
            None => self.begin_name(tokenizer, self.turn.syntax.calls.before_name),
        };
        if begun.and_then(|()| self.catch_up(tokenizer, tokenizer.encode_plain(body))).is_err() {
            (self.stage, self.matcher) = (stage, None);
        }
    }

    /// Gives a new grammar the tokens that were written before it began.
    fn catch_up(&mut self, tokenizer: &Tokenizer, tokens: Vec<TokenId>) -> Result<(), Error> {
        let Some(matcher) = &mut self.matcher else { return Ok(()) };
        tokens.into_iter().try_for_each(|token| matcher.push(&self.grammars, tokenizer, token))
    }

    fn next_grammar(&mut self, tokenizer: &Tokenizer, text: &str) -> Result<(), Error> {
        let calls = &self.turn.syntax.calls;
        match (self.stage, &calls.several) {
            (Stage::Name(before), _) => {
                let (name, start) = calls.split_name(text.strip_prefix(before).unwrap_or_default());
                self.begin_arguments(tokenizer, name, start)
            }
            (Stage::Answer | Stage::Next, _) if text.ends_with(calls.open) => {
                self.begin_name(tokenizer, calls.before_name)
            }
            (Stage::Arguments, Several::Listed { more, before_name, .. })
                if text.ends_with(more) =>
            {
                self.begin_name(tokenizer, before_name)
            }
            (Stage::Arguments, Several::Apart(between)) if !self.turn.single_call => {
                let lark = Lark::new(tokenizer);
                let start = format!("({})?", calls.opening(&lark, between, &self.turn.tools));
                self.follow(tokenizer, Stage::Next, lark.finish(&start))
            }
            _ => {
                (self.stage, self.matcher) = (Stage::Done, None);
                Ok(())
            }
        }
    }

    fn begin_name(&mut self, tokenizer: &Tokenizer, before: &'static str) -> Result<(), Error> {
        let lark = Lark::new(tokenizer);
        let name = self.turn.syntax.calls.name(&lark, &self.turn.tools);
        let start = format!("{} {name}", lark.literal(before));
        self.follow(tokenizer, Stage::Name(before), lark.finish(&start))
    }

    /// `start` is what has been written of them.
    fn begin_arguments(
        &mut self,
        tokenizer: &Tokenizer,
        name: &str,
        start: &str,
    ) -> Result<(), Error> {
        let Turn { syntax, tools, single_call, .. } = self.turn.clone();
        let grammar = |schema: &Value| syntax.calls.ending(tokenizer, schema, single_call);
        let tool = tools.iter().find(|tool| tool.name == name);
        let exact = tool.into_iter().flat_map(|tool| schema::attempts(&tool.parameters));
        let tried = exact.filter(|schema| try_apart(&grammar(schema)).is_ok());
        let last = self.last_call.take().filter(|(last, _)| last == name);
        for schema in last.map(|(_, schema)| schema).into_iter().chain(tried) {
            if self.follow(tokenizer, Stage::Arguments, grammar(&schema)).is_ok()
                && self.catch_up(tokenizer, tokenizer.encode(start)).is_ok()
                && let Some(matcher) = &mut self.matcher
            {
                matcher.fall_back_on(schema::fallbacks(&schema).iter().map(grammar));
                self.last_call = Some((name.into(), schema));
                return Ok(());
            }
        }
        self.follow(tokenizer, Stage::Arguments, grammar(&schema::for_arguments(&json!({}))))?;
        self.catch_up(tokenizer, tokenizer.encode(start))
    }

    fn follow(
        &mut self,
        tokenizer: &Tokenizer,
        stage: Stage,
        grammar: String,
    ) -> Result<(), Error> {
        self.matcher = None;
        self.matcher = Some(Matcher::new(&self.grammars, tokenizer, grammar)?);
        self.stage = stage;
        Ok(())
    }

    fn force(&mut self, tokenizer: &Tokenizer, texts: &[&str]) {
        self.forced.extend(tokenizer.encode(&texts.concat()));
    }
}
