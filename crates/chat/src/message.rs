use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spillway_images::Image;

use crate::{Error, ToolCall};

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

impl Role {
    /// Whether its messages may have images.
    pub fn shows_images(self) -> bool {
        matches!(self, Self::User | Self::Tool)
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// What a user or a tool shows, in order, each with the offset in `content` at which it stands.
    #[serde(skip)]
    pub images: Vec<(usize, Image)>,
    /// What an assistant thought before it answered. The template decides whether it is shown.
    pub reasoning: Option<String>,
    /// The calls that an assistant made.
    #[serde(default)]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a [`Role::Tool`] message answers.
    pub tool_call_id: Option<String>,
    /// The tool that such a message comes from. If it is absent, it is found from the id.
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let (content, images, tool_calls) = (content.into(), Vec::new(), Vec::new());
        Self { role, content, images, reasoning: None, tool_calls, tool_call_id: None, name: None }
    }

    /// A call to `tool` and its result, to try a template with.
    pub(crate) fn round(tool: &str) -> [Self; 2] {
        let (tool_calls, named) =
            (vec![ToolCall::new(tool, tool, json!({}))], Some(tool.to_owned()));
        [
            Self { tool_calls, ..Self::new(Role::Assistant, "") },
            Self { tool_call_id: named.clone(), name: named, ..Self::new(Role::Tool, "a") },
        ]
    }

    /// Adds an image after the content so far.
    pub fn push_image(&mut self, image: Image) {
        self.images.push((self.content.len(), image));
    }

    /// Adds text before the content and its images.
    pub fn prepend(&mut self, text: &str) {
        self.content.insert_str(0, text);
        self.images.iter_mut().for_each(|(offset, _)| *offset += text.len());
    }

    /// Adds another message's text and images, after a blank line.
    pub(crate) fn append(&mut self, other: Self) {
        append(&mut self.content, &other.content);
        let start = self.content.len() - other.content.len();
        self.images.extend(other.images.into_iter().map(|(offset, image)| (start + offset, image)));
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let offsets = || self.images.iter().map(|(offset, _)| *offset);
        if !self.images.is_empty() && !self.role.shows_images() {
            Err(Error::Invalid(
                "only a user or a tool can show an image. Move it to such a message.",
            ))
        } else if self.role != Role::Assistant
            && (self.reasoning.is_some() || !self.tool_calls.is_empty())
        {
            Err(Error::Invalid(
                "only an assistant can reason or call a tool. Move that to such a message.",
            ))
        } else if !offsets().is_sorted() || !offsets().all(|at| self.content.is_char_boundary(at)) {
            Err(Error::Invalid("an image's offset is not in its message. Use `push_image`."))
        } else {
            Ok(())
        }
    }

    /// The text, or with images a list of parts.
    fn content_json(&self) -> Value {
        if self.images.is_empty() {
            return self.content.as_str().into();
        }
        let text = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        let (mut parts, mut done) = (Vec::new(), 0);
        for &(offset, _) in &self.images {
            parts.extend(text(&self.content[std::mem::replace(&mut done, offset)..offset]));
            parts.push(json!({"type": "image"}));
        }
        parts.into_iter().chain(text(&self.content[done..])).collect()
    }

    /// The message as templates expect it.
    pub(crate) fn to_json(&self) -> Value {
        let mut fields = json!({ "role": self.role, "content": self.content_json() });
        if let Some(reasoning) = &self.reasoning {
            // Qwen and Gemma read the first name, gpt-oss the second.
            for name in ["reasoning_content", "thinking"] {
                fields[name] = reasoning.as_str().into();
            }
        }
        if !self.tool_calls.is_empty() {
            fields["tool_calls"] = self.tool_calls.iter().map(ToolCall::to_json).collect();
        }
        // Inkling's template takes a caller's name for that of its tool.
        let speaker = self.name.as_deref().filter(|_| self.tool_calls.is_empty());
        for (name, value) in [("tool_call_id", self.tool_call_id.as_deref()), ("name", speaker)] {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                fields[name] = value.into();
            }
        }
        fields
    }

    pub(crate) fn is_instruction(&self) -> bool {
        matches!(self.role, Role::System | Role::Developer)
    }

    pub(crate) fn is_plain_answer(&self) -> bool {
        self.role == Role::Assistant && self.tool_calls.is_empty()
    }

    /// About the length of its text in a prompt.
    pub(crate) fn bytes(&self) -> usize {
        // A role and its delimiters are several tokens.
        const FRAME_BYTES: usize = 64;
        let texts = [&self.reasoning, &self.tool_call_id, &self.name].into_iter().flatten();
        let calls = self.tool_calls.iter().map(|call| FRAME_BYTES + call.bytes());
        let frame_bytes = FRAME_BYTES * (1 + self.images.len());
        frame_bytes + self.content.len() + texts.map(String::len).chain(calls).sum::<usize>()
    }
}

/// Adds a paragraph.
pub(crate) fn append(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(more);
}
