//! A message with its images' files, as it is sent to a server and saved in a chat.

use serde::{Deserialize, Serialize};
use spillway_engine::Role;

use crate::images::ImageFile;

#[derive(Clone, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImageFile>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: String::new(), images: Vec::new() }
    }

    pub fn of_user(images: Vec<ImageFile>, text: impl Into<String>) -> Self {
        Self { images, ..Self::new(Role::User, text) }
    }

    /// With the images before the text, as the models were trained.
    pub fn for_engine(&self) -> spillway_engine::Message {
        let mut message = spillway_engine::Message::new(self.role, "");
        self.images.iter().for_each(|file| message.push_image(file.image.clone()));
        message.content.push_str(&self.content);
        message.reasoning = Some(self.reasoning.clone()).filter(|text| !text.is_empty());
        message
    }
}
