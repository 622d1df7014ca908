//! A message's content, in any dialect. Each part is shown to the model, or leaves a note there.

use serde_json::Value;
use spillway_engine::{Image, Message, Role};

use crate::failure::Result;
use crate::field::Field;
use crate::flags::with_flags;
use crate::request::Request;
use crate::uploads::Cause;

const BETWEEN_PARTS: &str = "\n\n";
const AN_IMAGE: &str = "An image";
const MISPLACED: &str =
    "an image must be a part of a user's message or of a tool's result. Move it.";
const UNREADABLE: &str = "audio, video and files are not supported. Send text.";
/// What only the server that wrote them can read.
const OPAQUE_FIELDS: [&str; 3] = ["encrypted_content", "encrypted_index", "signature"];

impl Request {
    /// The next message, from a string, a list of parts, or nothing.
    pub fn message(&mut self, role: Role, content: &Field) -> Result<Message> {
        let mut message = Message::new(role, "");
        self.add_content(&mut message, content)?;
        Ok(message)
    }

    /// The text of the same, for a place that can have no image.
    pub fn content(&mut self, content: &Field) -> Result<String> {
        Ok(self.message(Role::System, content)?.content)
    }

    pub fn add_content(&mut self, message: &mut Message, content: &Field) -> Result<()> {
        match content.value {
            Value::Array(_) => content.items()?.try_for_each(|part| self.add_part(message, &part)),
            Value::Null | Value::String(_) => add_field(message, "", content),
            _ => Err(content.must_be("a string or a list of parts")),
        }
    }

    pub fn add_part(&mut self, message: &mut Message, part: &Field) -> Result<()> {
        if part.value.is_string() {
            return add_field(message, "", part);
        }
        let (source, is_answer) = (part.get("source"), message.role == Role::Assistant);
        match part.kind()? {
            "image" | "image_url" | "input_image" => {
                let url = part.get("image_url");
                let url = if url.value.is_object() { url.get("url") } else { url };
                self.add_image(message, &url.or(source.get("data")).or(source.get("url")))?;
            }
            "thinking" | "reasoning" if is_answer => {
                add_reasoning(message, &self.content(&part.get("thinking").or(part.get("text")))?);
            }
            "redacted_thinking" => {}
            "refusal" => add_field(message, "", &part.get("refusal"))?,
            "tool_reference" => add_field(message, "", &part.get("tool_name"))?,
            "search_result" => {
                add_field(message, "Title: ", &part.get("title"))?;
                add_field(message, "Source: ", &source)?;
                self.add_content(message, &part.get("content"))?;
            }
            "document" => {
                add_field(message, "Title: ", &part.get("title"))?;
                add_field(message, "Context: ", &part.get("context"))?;
                match source.get("type").text_or_empty()? {
                    "text" => add_field(message, "", &source.get("data").required()?)?,
                    "content" => self.add_content(message, &source.get("content").required()?)?,
                    _ => self.leave_out(message, "A file", UNREADABLE),
                }
            }
            "file" | "input_file" | "container_upload" => {
                self.leave_out(message, "A file", UNREADABLE)
            }
            "audio" | "input_audio" | "audio_url" | "video" | "input_video" | "video_url" => {
                self.leave_out(message, "A recording", UNREADABLE)
            }
            _ if part.value.get("text").is_some() => add_field(message, "", &part.get("text"))?,
            "text" | "input_text" | "output_text" => drop(part.get("text").required()?),
            kind if kind.ends_with("tool_use") || kind.ends_with("tool_result") => {
                add_text(message, &trace(part.value))
            }
            kind => {
                let cause = format!("a part of type `{kind}` is not supported. Send text.");
                self.leave_out(message, "A part", cause)
            }
        }
        Ok(())
    }

    /// Adds the image that a string of base64 or a URL gives, or else a note in its place.
    pub fn add_image(&mut self, message: &mut Message, source: &Field) -> Result<()> {
        match self.image(message.role, source.text_or_empty()?) {
            Ok(image) => message.push_image(image),
            Err(cause) => self.leave_out(message, AN_IMAGE, cause),
        }
        Ok(())
    }

    fn image(&mut self, role: Role, source: &str) -> Result<Image, Cause> {
        self.vision.clone()?;
        match source {
            _ if !role.shows_images() => Err(MISPLACED.into()),
            "" => Err("the image has no data. Send it in base64, as a data: URL.".into()),
            _ => self.uploads.as_mut().ok_or(UNREADABLE)?.image(source),
        }
    }

    /// Leaves a note in the next message.
    fn leave_out(&mut self, message: &mut Message, what: &str, cause: impl Into<Cause>) {
        self.left_out.push((self.messages.len(), cause.into()));
        add_text(message, &note(what));
    }

    /// Puts notes in the place of images that have turned out to be unreadable.
    pub fn leave_out_images(
        &mut self,
        unreadable: &[(Image, spillway_engine::Error)],
    ) -> Result<()> {
        for (index, message) in self.messages.iter_mut().enumerate() {
            let (text, mut done) = (std::mem::take(&mut message.content), 0);
            for (offset, image) in std::mem::take(&mut message.images) {
                add_text(message, &text[std::mem::replace(&mut done, offset)..offset]);
                match unreadable.iter().find(|(bad, _)| *bad == image) {
                    Some((_, cause)) => {
                        self.left_out.push((index, with_flags(cause)));
                        add_text(message, &note(AN_IMAGE));
                    }
                    None => message.push_image(image),
                }
            }
            add_text(message, &text[done..]);
        }
        self.check_left_out()
    }
}

/// The cause is not in a note, since it may change from turn to turn, and the prefix would be lost.
fn note(what: &str) -> String {
    format!("[{what} was left out: it cannot be shown to this model.]")
}

/// What another server's hosted tool did, as text.
pub fn trace(json: &Value) -> String {
    fn readable(json: &Value) -> Value {
        match json {
            Value::Array(items) => items.iter().map(readable).collect(),
            Value::Object(fields) => fields
                .iter()
                .filter(|(key, _)| !OPAQUE_FIELDS.contains(&key.as_str()))
                .map(|(key, value)| (key.clone(), readable(value)))
                .collect(),
            _ => json.clone(),
        }
    }
    readable(json).to_string()
}

/// Adds a part to a message's text.
pub fn append(text: &mut String, part: &str) {
    if !text.is_empty() && !part.is_empty() {
        text.push_str(BETWEEN_PARTS);
    }
    text.push_str(part);
}

/// The same, but nothing comes between an image and the text after it.
fn add_text(message: &mut Message, part: &str) {
    match message.images.last() {
        Some(&(offset, _)) if offset == message.content.len() => message.content.push_str(part),
        _ => append(&mut message.content, part),
    }
}

fn add_field(message: &mut Message, label: &str, field: &Field) -> Result<()> {
    let text = field.text()?.filter(|text| !text.is_empty());
    text.into_iter().for_each(|text| add_text(message, &[label, text].concat()));
    Ok(())
}

pub fn add_reasoning(message: &mut Message, text: &str) {
    if !text.is_empty() {
        append(message.reasoning.get_or_insert_default(), text);
    }
}
