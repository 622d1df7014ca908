//! `spillway run` at a terminal: a conversation.

mod conversation;
mod editor;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use spillway_engine::{Bytes, ErrorKind};
use spillway_server::IMAGE_BYTES;

pub use self::conversation::Conversation;
use self::editor::{Editor, Typed, first_word};
use crate::answer_flags::AnswerFlags;
use crate::answering::{Answerer, Ending};
use crate::arguments::Run;
use crate::folders;
use crate::images::{self, ImageFile};
use crate::interrupt::Interrupted;
use crate::message::Message;
use crate::output::{explain, note, printable};
use crate::settings::{self, Invocation};

const HINT: &str = "/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.";
const HELP: &str = r#"/set              Show the settings
/set KEY VALUE    Change one, as its flag would: /set temperature 0.2, or /set no-reasoning
/unset KEY        Go back to the model's own
/system TEXT      The same as /set system TEXT
/image FILE       Show an image with the next message
/clear            Start a new chat
/exit             Leave, as Ctrl-D does. --continue comes back to this chat

For several lines, put """ before and after them, press Alt-Enter, or paste them.
Ctrl-C stops an answer. Up and Ctrl-R find what you typed before."#;
const FULL: &str = "To go on, start over with /clear, or restart with a larger --context.";
const LEFT_OUT: &str = "That message is not part of the conversation.";

struct Chat<'a> {
    invocation: Invocation,
    conversation: Conversation,
    answerer: Answerer<'a>,
    /// Those of `--image`, which go with the first message of each conversation.
    first_images: Vec<ImageFile>,
    next_images: Vec<ImageFile>,
    /// What is planned for all of a conversation's images.
    room_bytes: u64,
}

pub fn chat(arguments: &Run, mut invocation: Invocation, images: Vec<ImageFile>) -> Result<()> {
    let conversation = Conversation::open(arguments, &mut invocation, true)?;
    let room_bytes = conversation.image_bytes() + images::total_bytes(&images) + IMAGE_BYTES as u64;
    let mut answerer = Answerer::new(arguments, room_bytes, true);
    let greeting =
        [&conversation.messages[..], &[Message::of_user(images.clone(), "Hello")]].concat();
    if let Some(url) = answerer.prepare(&conversation.request(&greeting))? {
        note(format_args!("Using the server at {url}."));
    }
    drop(greeting);
    if let [.., question, answer] = &conversation.messages[..] {
        let (turn, question) = (conversation.messages.len() / 2, printable(&question.content));
        note(format_args!(
            "Continuing after turn {turn}:\n> {question}\n{}",
            printable(&answer.content)
        ));
    }
    let (first_images, next_images) = (images.clone(), images);
    let chat = Chat { invocation, conversation, answerer, first_images, next_images, room_bytes };
    chat.run(Editor::new(!arguments.no_history)?)
}

impl Chat<'_> {
    fn run(mut self, mut editor: Editor) -> Result<()> {
        note(HINT);
        loop {
            let prompt = "[image] ".repeat(self.next_images.len()) + "> ";
            match self.answerer.rest_during(|| editor.read(&prompt))? {
                Typed::Nothing => {}
                Typed::CtrlC => note(HINT),
                Typed::End => return Ok(()),
                Typed::Message(text) => self.say(text)?,
                Typed::Command(name, _) if ["/exit", "/quit", "/bye"].contains(&&*name) => {
                    return Ok(());
                }
                Typed::Command(name, text) => {
                    if let Err(error) = self.obey(&name, &text) {
                        note(format_args!("error: {}", explain(&error)));
                    }
                }
            }
        }
    }

    fn say(&mut self, text: String) -> Result<()> {
        let question = Message::of_user(std::mem::take(&mut self.next_images), text);
        match self.conversation.ask(&mut self.answerer, question) {
            Ok(answer) if answer.message().is_none() => note(LEFT_OUT),
            Ok(answer) if answer.ending == Ending::FullContext => {
                note(format_args!("The answer was cut short by the end of the context. {FULL}"))
            }
            Ok(_) => {}
            Err(error) if error.is::<io::Error>() => return Err(error),
            Err(error) if error.is::<Interrupted>() => note(LEFT_OUT),
            // The conversation so far is worth more than the turn that failed.
            Err(error) => {
                note(format_args!("error: {}", explain(&error)));
                match error.downcast_ref().map(spillway_engine::Error::kind) {
                    Some(ErrorKind::Context) if !self.conversation.messages.is_empty() => {
                        note(format_args!("{LEFT_OUT} {FULL}"))
                    }
                    _ => note(LEFT_OUT),
                }
            }
        }
        if self.conversation.messages.is_empty() {
            self.next_images.clone_from(&self.first_images);
        }
        Ok(())
    }

    fn obey(&mut self, name: &str, text: &str) -> Result<()> {
        match (name, text) {
            ("/help" | "/?", _) => note(HELP),
            ("/clear", "") => {
                self.conversation.start_over();
                self.next_images.clone_from(&self.first_images);
            }
            ("/set" | "/system", "") => self.show_settings(),
            ("/set", _) => self.set(first_word(text).0, Some(first_word(text).1))?,
            ("/system", _) => self.set("system", Some(text))?,
            ("/clear", _) => bail!("/clear takes nothing after it."),
            ("/unset" | "/image", "") => bail!("{name} needs more. /help shows how."),
            ("/unset", _) => self.set(text, None)?,
            ("/image", _) => self.add_image(text)?,
            _ => bail!(
                r#"there is no command {name}. /help lists them. To send it as a message, put """ before and after it."#
            ),
        }
        Ok(())
    }

    fn show_settings(&self) {
        for key in keys() {
            let value = self.invocation.value(&key).unwrap_or_else(|| "(not set)".into());
            note(printable(&format!("{key:20}{value}")));
        }
    }

    fn set(&mut self, key: &str, value: Option<&str>) -> Result<()> {
        let (key, keys) = (key.trim_start_matches("--"), keys());
        if keys.iter().all(|known| known != key) {
            let nearest = settings::nearest(key, keys.iter().map(String::as_str));
            bail!(
                "a chat has no setting {key:?}. The nearest is `{nearest}`, and /set lists them."
            );
        }
        self.invocation.set(key, value)?;
        self.conversation.flags = self.invocation.flags()?;
        Ok(())
    }

    /// A terminal quotes or escapes the name of a file that is dropped on it.
    fn add_image(&mut self, text: &str) -> Result<()> {
        let paths = match shlex::split(text) {
            Some(words) if !folders::with_home(Path::new(text)).exists() && cfg!(unix) => words,
            _ => vec![text.trim_matches('"').into()],
        };
        let paths: Vec<PathBuf> =
            paths.iter().map(|path| folders::with_home(path.as_ref())).collect();
        let held_bytes = self.conversation.image_bytes() + images::total_bytes(&self.next_images);
        let bound = format!(
            "the {} that a chat has for them. Scale them down, or start over with /clear",
            Bytes(self.room_bytes)
        );
        self.next_images.extend(images::read_within(&paths, self.room_bytes - held_bytes, &bound)?);
        Ok(())
    }
}

fn keys() -> Vec<String> {
    let flags = AnswerFlags::augment_args(clap::Command::new(""));
    flags.get_arguments().filter_map(|flag| flag.get_long()).map(String::from).collect()
}
