//! The messages so far, and the file that they are saved in.

use anyhow::Result;
use serde_json::Value;
use spillway_hub::Hub;

use crate::answer_flags::AnswerFlags;
use crate::answering::{Answer, Answerer, Input, Request};
use crate::arguments::Run;
use crate::message::Message;
use crate::output::{note, warn};
use crate::saved_chats::{SavedChat, Turn};
use crate::settings::Invocation;

pub struct Conversation {
    /// Questions and answers, in turn.
    pub messages: Vec<Message>,
    pub flags: AnswerFlags,
    schema: Option<Value>,
    saved: Option<SavedChat>,
}

impl Conversation {
    /// A single answer is saved only as a part of a chat that it continues.
    pub fn open(arguments: &Run, invocation: &mut Invocation, is_chat: bool) -> Result<Self> {
        let schema = arguments.schema.as_deref().map(crate::input::schema).transpose()?;
        let (mut messages, mut saved) = (Vec::new(), None);
        if is_chat || arguments.r#continue {
            let mut chat = SavedChat::new(model_key(arguments, invocation));
            let turns = if arguments.r#continue { chat.resume()? } else { Vec::new() };
            match turns.last() {
                Some(_) if invocation.is_given("system") => {}
                Some(last) => invocation.set("system", last.system.as_deref())?,
                None if arguments.r#continue => {
                    note("This model has no saved chat, so one begins.")
                }
                None => {}
            }
            messages.extend(turns.into_iter().flat_map(|turn| [turn.question, turn.answer]));
            saved = Some(chat).filter(|_| !arguments.no_history);
        }
        Ok(Self { messages, flags: invocation.flags()?, schema, saved })
    }

    pub fn request<'a>(&'a self, messages: &'a [Message]) -> Request<'a> {
        Request {
            input: Input::Messages(messages),
            flags: &self.flags,
            schema: self.schema.as_ref(),
        }
    }

    /// The question stays only if its answer has begun. The turn is saved before it is shown to be over.
    pub fn ask(&mut self, answerer: &mut Answerer, question: Message) -> Result<Answer> {
        self.messages.push(question);
        let (mut saved, mut kept) = (self.saved.take(), None);
        let answer = answerer.answer(&self.request(&self.messages), &mut |answer| {
            kept = answer.message();
            if let (Some(saved), Some(answer)) = (&mut saved, &kept) {
                self.save(saved, answer);
            }
        });
        self.saved = saved;
        match kept {
            Some(message) => self.messages.push(message),
            None => _ = self.messages.pop(),
        }
        answer
    }

    fn save(&self, saved: &mut SavedChat, last: &Message) {
        let turns = Vec::from_iter(self.messages.chunks(2).map(|pair| Turn {
            system: self.flags.system.clone(),
            question: &pair[0],
            answer: pair.get(1).unwrap_or(last),
        }));
        if let Err(cause) = saved.save(&turns) {
            warn(&format!("the chat cannot be saved: {cause}."));
        }
    }

    pub fn start_over(&mut self) {
        self.messages.clear();
        self.saved.iter_mut().for_each(SavedChat::start_over);
    }

    pub fn image_bytes(&self) -> u64 {
        self.messages.iter().map(|message| crate::images::total_bytes(&message.images)).sum()
    }
}

/// Chats belong to a name from the settings, or else to a model's path, however it was named.
fn model_key(arguments: &Run, invocation: &Invocation) -> String {
    let model = &arguments.load.model;
    let path = || Hub::from_environment().find(model).ok()??.canonicalize().ok();
    let own = || path().as_ref().unwrap_or(model).to_string_lossy().into();
    invocation.model_name().map_or_else(own, String::from)
}
