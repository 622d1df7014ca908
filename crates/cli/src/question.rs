//! What `run` is asked: images, piped input and the words of PROMPT, in that order.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;

use crate::arguments::Run;
use crate::images::ImageFile;
use crate::message::Message;
use crate::usage::Usage;
use crate::{input, output};

/// After so long, a user who gave a PROMPT is told what the command is waiting for.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Question {
    piped: String,
    words: String,
}

impl Question {
    /// None if there is no question, and a user at a terminal to chat with.
    pub fn read(arguments: &Run) -> Result<Option<Self>> {
        check_words(arguments)?;
        let (is_dash, is_terminal) = (arguments.prompt == ["-"], io::stdin().is_terminal());
        let usage = |message: &str| Err(Usage(message.into()).into());
        if is_dash && arguments.no_stdin {
            return usage(
                "`-` stands for standard input, which --no-stdin leaves unread. Leave one out.",
            );
        }
        if arguments.prompt.is_empty() && is_terminal && !arguments.no_stdin {
            return match arguments.raw || arguments.json {
                true => usage("--raw and --json need a PROMPT, or text on standard input."),
                false => Ok(None),
            };
        }
        let words = if is_dash { String::new() } else { arguments.prompt.join(" ") };
        let mut piped = match () {
            _ if arguments.no_stdin || is_terminal && !is_dash => String::new(),
            _ if words.is_empty() => input::standard_input()?,
            _ => standard_input_with_reminder()?,
        };
        piped.drain(..piped.len() - input::without_mark(&piped).len());
        if piped.is_empty() && words.is_empty() && arguments.image.is_empty() {
            return usage("the prompt is empty. Give a PROMPT, or text on standard input.");
        }
        Ok(Some(Self { piped, words }))
    }

    /// The two texts as they are, with nothing between them.
    pub fn into_raw(self) -> String {
        self.piped + &self.words
    }

    /// The two texts, with an empty line between them.
    pub fn into_message(self, images: Vec<ImageFile>) -> Message {
        let [piped, words] = [self.piped, self.words].map(input::with_plain_line_ends);
        let between = match () {
            _ if piped.is_empty() || words.is_empty() || piped.ends_with("\n\n") => "",
            _ if piped.ends_with('\n') => "\n",
            _ => "\n\n",
        };
        Message::of_user(images, piped + between + &words)
    }
}

/// A shell makes `--image *.png` one flag and several words, and the model would get only their names.
fn check_words(arguments: &Run) -> Result<(), Usage> {
    let is_stray = |word: &&String| {
        let (path, images) = (Path::new(word), &arguments.image);
        !images.is_empty()
            && images.iter().all(|image| image != path)
            && path.is_file()
            && path.extension().is_some_and(|ending| {
                ["png", "jpg", "jpeg", "webp"]
                    .iter()
                    .any(|known| ending.eq_ignore_ascii_case(known))
            })
    };
    arguments.prompt.iter().find(is_stray).map_or(Ok(()), |word| {
        Err(Usage(format!(
            "{word:?} would be a word of the prompt. Put --image before each image, or quote the whole prompt."
        )))
    })
}

/// A pipe is waited for however slow it is, since giving up would drop its text.
fn standard_input_with_reminder() -> Result<String> {
    let (done, wait) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if wait.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            output::note(
                "Waiting for standard input to end. If nothing is piped in, add --no-stdin.",
            );
        }
    });
    let text = input::standard_input();
    drop(done);
    text
}
