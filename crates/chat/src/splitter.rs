//! Telling an answer's reasoning from its text while it streams.

pub(crate) const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

/// A stretch of an answer. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Reasoning(String),
    Text(String),
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Only here does `<think>` open reasoning. Later it is something that the answer mentions.
    Start,
    Reasoning,
    Text,
}

/// Splits an answer at `<think>` and `</think>`, dropping the tags and the line breaks around
/// them. The result does not depend on how the answer is cut into pieces.
#[derive(Debug)]
pub struct Splitter {
    state: State,
    follows_tag: bool,
    /// Text that could still turn out to be a tag, or the line breaks before one.
    held: String,
}

impl Splitter {
    /// `in_reasoning` is [`crate::Prompt::in_reasoning`].
    pub fn new(in_reasoning: bool) -> Self {
        let state = if in_reasoning { State::Reasoning } else { State::Start };
        Self { state, follows_tag: in_reasoning, held: String::new() }
    }

    /// Takes the next piece of the answer and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held.push_str(text);
        let mut parts = Vec::new();
        loop {
            if self.follows_tag {
                self.held = self.held.trim_start_matches('\n').into();
                self.follows_tag = self.held.is_empty();
            }
            match self.state {
                State::Start => match self.held.trim_start() {
                    rest if rest.starts_with(OPEN) => {
                        self.pass_tag(self.held.len() - rest.len() + OPEN.len(), State::Reasoning);
                    }
                    rest if OPEN.starts_with(rest) => return parts,
                    _ => self.state = State::Text,
                },
                State::Reasoning => {
                    let close = self.held.find(CLOSE);
                    let partial = (1..CLOSE.len()).find(|&end| self.held.ends_with(&CLOSE[..end]));
                    let tag_start = close.unwrap_or(self.held.len() - partial.unwrap_or(0));
                    let certain = self.held[..tag_start].trim_end_matches('\n').len();
                    parts.extend(self.release(certain));
                    if close.is_none() {
                        return parts;
                    }
                    self.pass_tag(tag_start - certain + CLOSE.len(), State::Text);
                }
                State::Text => {
                    parts.extend(self.release(self.held.len()));
                    return parts;
                }
            }
        }
    }

    /// Ends the answer and returns what was held back.
    pub fn finish(&mut self) -> Option<Part> {
        self.release(self.held.len())
    }

    fn pass_tag(&mut self, tag_end: usize, next: State) {
        self.held.drain(..tag_end);
        self.state = next;
        self.follows_tag = true;
    }

    fn release(&mut self, bytes: usize) -> Option<Part> {
        let text: String = self.held.drain(..bytes).collect();
        (bytes > 0).then_some(match self.state {
            State::Reasoning => Part::Reasoning(text),
            State::Start | State::Text => Part::Text(text),
        })
    }
}
