//! What a sandbox is asked to do, and what it may spend on it.

use std::borrow::Cow;

use minijinja::Value;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::jinja::Program;
use crate::{Error, matcher, schema};

/// Its values are sent as JSON text, and received as a template's.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request<'a, V = &'a RawValue> {
    Render(Rendering<'a, V>),
    /// Compiles a grammar, only to see whether it can be. The answer is empty.
    TryGrammar(Cow<'a, str>),
    /// Finds the part of a schema that can be compiled. Both are given as JSON.
    TrySchema(Cow<'a, str>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Rendering<'a, V> {
    pub source: Cow<'a, str>,
    /// A later entry replaces an earlier one of the same name.
    pub variables: Vec<(Cow<'a, str>, V)>,
    pub messages: Vec<V>,
    pub opens_answer: bool,
    pub fuel: u64,
    pub limit_bytes: usize,
}

impl<V> Request<'_, V> {
    /// The memory for a request of so many bytes, besides its own.
    pub fn allowance_bytes(&self, request_bytes: usize) -> usize {
        match self {
            // The published templates hold up to seven copies of their longest message.
            Self::Render(_) => (4 << 20) + 8 * request_bytes,
            Self::TryGrammar(_) | Self::TrySchema(_) => matcher::MATCHER_BYTES,
        }
    }
}

/// Keeps the last template that it compiled, since a prompt takes several renderings.
#[derive(Default)]
pub(super) struct Interpreter(Option<(String, Program)>);

impl Interpreter {
    pub fn run(&mut self, request: Request<Value>) -> Result<String, Error> {
        let rendering = match request {
            Request::Render(rendering) => rendering,
            Request::TryGrammar(grammar) => {
                return matcher::try_out(&grammar).map(|()| String::new());
            }
            Request::TrySchema(schema) => return schema::mend(&schema),
        };
        let program = match &mut self.0 {
            Some((source, program)) if *source == rendering.source => program,
            last => {
                &last.insert((rendering.source.to_string(), Program::new(&rendering.source)?)).1
            }
        };
        let mut values = rendering.variables;
        values.push(("messages".into(), rendering.messages.into()));
        values.push(("add_generation_prompt".into(), rendering.opens_answer.into()));
        let values = values.into_iter().map(|(name, value)| (name.into_owned(), value));
        program.run(Value::from_pairs(values), rendering.fuel, rendering.limit_bytes)
    }
}
