//! Which tokens a grammar allows next, through llguidance.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use llguidance::ParserFactory;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use serde_json::{Value, json};
use spillway_tokenizer::{TokenId, Tokenizer};

use crate::Error;
use crate::error::excerpt;
use crate::grammar::{MAX_GRAMMAR_BYTES, json_rule};
use crate::sandbox::{Request, Sandbox};

/// The tries of the vocabulary while they are built, for each token and each byte of its text.
const TRIE_BYTES_PER_TOKEN: usize = 120;
const TRIE_BYTES_PER_BYTE: usize = 16;
/// The largest grammar, while it is compiled or at the limits below.
pub(crate) const MATCHER_BYTES: usize = 16 << 20;
const MAX_LEXER_STATES: usize = 6_000;
const MAX_SYMBOLS: usize = 20_000;
/// Each optional property that may come next takes four, and a schema has up to 600.
const MAX_ITEMS: usize = 4_000;
/// A restart compiles the grammar and reads the answer again, on the engine's thread. After the
/// first few, each has to be earned by so many tokens. A string of bounded length takes over 100.
const FREE_RESTARTS: usize = 4;
const TOKENS_PER_RESTART: usize = 16;

/// What a model's grammars share. Its tables are built when the first grammar needs them.
#[derive(Default)]
pub struct Grammars {
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// Callers' threads check one schema at a time, so that one allowance covers them all.
pub(crate) fn check_alone() -> MutexGuard<'static, ()> {
    static CHECKING: Mutex<()> = Mutex::new(());
    CHECKING.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Grammars {
    /// The most memory that grammars take, with so many answers running and one being checked.
    pub fn bytes(tokenizer: &Tokenizer, answers: usize) -> usize {
        let text_bytes: usize =
            (0..tokenizer.len() as TokenId).map(|id| tokenizer.bytes(id).len()).sum();
        tokenizer.len() * TRIE_BYTES_PER_TOKEN
            + text_bytes * TRIE_BYTES_PER_BYTE
            + (answers + 1) * MATCHER_BYTES
    }

    pub(crate) fn check(&self, tokenizer: &Tokenizer, grammar: &str) -> Result<(), Error> {
        let _alone = check_alone();
        try_apart(grammar)?;
        let mut matcher = self.compile(tokenizer, grammar)?;
        matcher.compute_mask().map(drop).map_err(failed)
    }

    fn compile(&self, tokenizer: &Tokenizer, grammar: &str) -> Result<llguidance::Matcher, Error> {
        if grammar.len() > MAX_GRAMMAR_BYTES {
            return Err(failed(format!(
                "without its descriptions it exceeds {MAX_GRAMMAR_BYTES} bytes"
            )));
        }
        let factory = self.factory.get_or_init(|| factory(tokenizer)).as_ref().map_err(failed)?;
        parser(factory, grammar)
    }
}

fn parser(factory: &ParserFactory, grammar: &str) -> Result<llguidance::Matcher, Error> {
    let matcher =
        llguidance::Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar.into())));
    matcher.get_error().map_or(Ok(matcher), |cause| Err(failed(cause)))
}

fn marked(bytes: &[u8]) -> Vec<u8> {
    [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    // The trie counts a node's ancestors in ten bits.
    const MAX_TOKEN_BYTES: usize = 1000;
    let word = |id| match tokenizer.bytes(id) {
        bytes if bytes.len() > MAX_TOKEN_BYTES => Vec::new(),
        bytes if tokenizer.is_control(id) => marked(bytes),
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        _ if tokenizer.stop_tokens().contains(&id) => Vec::new(),
        bytes => bytes.into(),
    };
    factory_of((0..tokenizer.len() as TokenId).map(word).collect())
}

fn factory_of(mut words: Vec<Vec<u8>>) -> Result<ParserFactory, String> {
    // A model has any number of stop tokens, so one past the vocabulary stands for them all.
    let end = words.len() as TokenId;
    words.reserve_exact(1);
    words.push(marked(b"<end>"));
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
    drop(words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    // Slices of the vocabulary would save a few milliseconds a token, for several more tries.
    let mut factory =
        ParserFactory::new(&tokens, InferenceCapabilities::default(), &[]).map_err(excerpt)?;
    *factory.quiet().limits_mut() = limits();
    Ok(factory)
}

/// The defaults bound the work for each token's mask, at about 20 ms beyond the walk through the
/// vocabulary.
fn limits() -> ParserLimits {
    ParserLimits {
        max_lexer_states: MAX_LEXER_STATES,
        max_grammar_size: MAX_SYMBOLS,
        max_items_in_row: MAX_ITEMS,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// Compiles a schema as far as that needs no vocabulary, and gives the cause if it fails.
pub(crate) fn try_schema(schema: &Value) -> Result<(), String> {
    let grammar = TopLevelGrammar::from_lark(format!("start: {}", json_rule(schema, json!({}))));
    let compile = || GrammarInit::Serialized(grammar).to_internal(None, limits()).map(drop);
    // Its message goes on to quote the grammar.
    let cause = |error: String| {
        let line = error.lines().next().unwrap_or_default();
        excerpt(line.split_once("JSON schema: ").map_or(line, |(_, cause)| cause))
    };
    catch_unwind(AssertUnwindSafe(compile)).map_err(|error| cause(error.to_string()))
}

/// Compiles a grammar in a sandbox, which finds out whether that stays within its memory and time.
pub(crate) fn try_apart(grammar: &str) -> Result<(), Error> {
    Sandbox::start(&|| false)?.run(&Request::TryGrammar(grammar.into())).map(drop)
}

/// The sandbox's side. Its vocabulary is the bytes, and one token for all the control tokens.
pub(crate) fn try_out(grammar: &str) -> Result<(), Error> {
    let bytes = (0..TokTrie::SPECIAL_TOKEN_MARKER).map(|byte| vec![byte]);
    let factory = factory_of(bytes.chain([marked(b"<control>")]).collect()).map_err(failed)?;
    let renumber = |piece: &str| match piece.split_once("]>") {
        Some((id, rest)) if id.parse::<TokenId>().is_ok() => format!("255]>{rest}"),
        _ => piece.into(),
    };
    let grammar: String = grammar.split_inclusive("<[").map(renumber).collect();
    parser(&factory, &grammar)?.compute_mask().map(drop).map_err(failed)
}

fn failed(cause: impl ToString) -> Error {
    Error::Schema(excerpt(cause))
}

/// A grammar, and the tokens that have been written under it.
pub(crate) struct Matcher {
    state: Option<llguidance::Matcher>,
    grammar: String,
    /// Looser grammars, the next one last, for when this one passes a limit.
    fallbacks: Vec<String>,
    tokens: Vec<TokenId>,
    restarts: usize,
}

impl Matcher {
    pub fn new(grammars: &Grammars, tokenizer: &Tokenizer, grammar: String) -> Result<Self, Error> {
        Ok(Self {
            state: Some(grammars.compile(tokenizer, &grammar)?),
            grammar,
            tokens: Vec::new(),
            restarts: 0,
            fallbacks: Vec::new(),
        })
    }

    pub fn fall_back_on(&mut self, grammars: impl DoubleEndedIterator<Item = String>) {
        self.fallbacks = grammars.rev().filter(|each| *each != self.grammar).collect();
        self.fallbacks.dedup();
    }

    /// Sets the logit of every token that may not come next to minus infinity.
    pub fn mask(
        &mut self,
        grammars: &Grammars,
        tokenizer: &Tokenizer,
        logits: &mut [f32],
    ) -> Result<(), Error> {
        let mask = self.run(grammars, tokenizer, |state| state.compute_mask().map_err(failed))?;
        let end = tokenizer.len() as TokenId;
        let is_allowed = |token: TokenId| match tokenizer.stop_tokens().contains(&token) {
            true => mask.is_allowed(end),
            false => token < end && mask.is_allowed(token),
        };
        for (token, logit) in (0..).zip(&mut *logits) {
            if !is_allowed(token) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let is_open = logits.iter().any(|logit| logit.is_finite());
        is_open.then_some(()).ok_or_else(|| failed("no token of this model can continue it"))
    }

    pub fn push(
        &mut self,
        grammars: &Grammars,
        tokenizer: &Tokenizer,
        token: TokenId,
    ) -> Result<(), Error> {
        self.run(grammars, tokenizer, |state| state.consume_token(token).map_err(failed))?;
        self.tokens.push(token);
        Ok(())
    }

    /// Whether what has been written is `text`, or the start of it.
    pub fn may_spell(&self, tokenizer: &Tokenizer, text: &str) -> bool {
        self.tokens
            .iter()
            .try_fold(text.as_bytes(), |rest, &token| rest.strip_prefix(tokenizer.bytes(token)))
            .is_some()
    }

    /// Whether what has been written starts with all of `text`.
    pub fn has_spelled(&self, tokenizer: &Tokenizer, text: &str) -> bool {
        let written = self.tokens.iter().flat_map(|&token| tokenizer.bytes(token));
        written.take(text.len()).eq(text.as_bytes())
    }

    /// The text that has been written, once nothing can be added to it.
    pub fn whole_text(&self, tokenizer: &Tokenizer) -> Option<Vec<u8>> {
        let text = self.tokens.iter().flat_map(|&token| tokenizer.bytes(token)).copied();
        self.state.as_ref()?.is_stopped().then(|| text.collect())
    }

    /// The lexer keeps each state that any token could have led to. When that reaches its limit, a
    /// fresh one needs only the states that the answer went through.
    fn run<T>(
        &mut self,
        grammars: &Grammars,
        tokenizer: &Tokenizer,
        step: impl Fn(&mut llguidance::Matcher) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if let Some(Ok(result)) = self.state.as_mut().map(&step) {
            return Ok(result);
        }
        loop {
            let result = self.restart(grammars, tokenizer).and_then(&step);
            match self.fallbacks.pop_if(|_| result.is_err()) {
                Some(looser) => (self.grammar, self.restarts) = (looser, 0),
                None => return result,
            }
        }
    }

    fn restart(
        &mut self,
        grammars: &Grammars,
        tokenizer: &Tokenizer,
    ) -> Result<&mut llguidance::Matcher, Error> {
        self.state = None;
        self.restarts += 1;
        if self.restarts > FREE_RESTARTS + self.tokens.len() / TOKENS_PER_RESTART {
            return Err(failed("following it takes too much work for each token"));
        }
        let state = self.state.insert(grammars.compile(tokenizer, &self.grammar)?);
        state.consume_tokens(&self.tokens).map_err(failed)?;
        Ok(state)
    }
}
