//! The grammars that a call is held to in turn: of its opening, its name, and the rest.

use serde_json::Value;
use spillway_tokenizer::{TokenId, Tokenizer};

use super::{Calls, Notation, Several, glm};
use crate::Tool;
use crate::grammar::{Lark, quoted};

impl Calls {
    /// The token without which no call opens, if there is one.
    pub fn opening_token(&self, tokenizer: &Tokenizer) -> Option<TokenId> {
        match self.notation {
            Notation::Dsml => {
                tokenizer.encode(self.open).into_iter().find(|&it| tokenizer.is_control(it))
            }
            _ => tokenizer.token(self.open),
        }
    }

    /// The grammar of a call's opening, with `before` before it.
    pub fn opening(&self, lark: &Lark, before: &str, tools: &[Tool]) -> String {
        match self.notation {
            Notation::Addressed => {
                format!("{} ({})? {}", lark.literal(before), names(tools), lark.literal(self.open))
            }
            _ => lark.literal(&[before, self.open].concat()),
        }
    }

    /// The grammar of a tool's name, and of what shows that it has ended.
    pub fn name(&self, lark: &Lark, tools: &[Tool]) -> String {
        match self.notation {
            Notation::Pairs => glm::name(lark, tools),
            _ => format!("({}) {}", names(tools), lark.literal(self.after_name)),
        }
    }

    /// Splits what was written under [`Self::name`] into the name and the start of the arguments.
    pub fn split_name<'a>(&self, text: &'a str) -> (&'a str, &'a str) {
        match self.notation {
            Notation::Pairs => text.split_at(text.find('<').unwrap_or(text.len())),
            _ => (text.strip_suffix(self.after_name).unwrap_or_default(), ""),
        }
    }

    /// The whole grammar of the rest of a call: arguments under `schema`, and what closes them.
    pub fn ending(&self, tokenizer: &Tokenizer, schema: &Value, single_call: bool) -> String {
        let mut lark = Lark::new(tokenizer);
        let arguments = (self.arguments)(&mut lark, schema);
        // A closing tag that is also a stop token is never part of an answer.
        let is_stop = |token| tokenizer.stop_tokens().contains(&token);
        let close = if tokenizer.token(self.close).is_some_and(is_stop) { "" } else { self.close };
        let ends = match self.several {
            Several::Listed { end, .. } if single_call => vec![[end, close]],
            Several::Listed { end, more, .. } => vec![[end, close], [more, ""]],
            _ => vec![["", close]],
        };
        let end =
            |[end, close]: [&str; 2]| lark.literal(&[self.after_arguments, end, close].concat());
        let ends = ends.into_iter().map(end).collect::<Vec<_>>().join(" | ");
        lark.finish(&format!("{arguments} ({ends})"))
    }
}

pub(super) fn names<'a>(tools: impl IntoIterator<Item = &'a Tool>) -> String {
    tools.into_iter().map(|tool| quoted(&tool.name)).collect::<Vec<_>>().join(" | ")
}
