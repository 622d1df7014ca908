//! Looks at JSON as it arrives, before anything is built from it. It bounds the tree that parsing
//! would make, and points out the attachments, which are not to be parsed.

use crate::failure::{Failure, Kind, Result};
use crate::limits;

/// Where the dialects put base64 or a URL, by the keys on the way there. Lists do not count.
const ATTACHMENTS: [&[u8]; 14] = [
    b"/images",
    b"/messages/images",
    b"/messages/content/source/data",
    b"/messages/content/content/source/data",
    b"/messages/content/source/url",
    b"/messages/content/content/source/url",
    b"/messages/content/image_url",
    b"/messages/content/image_url/url",
    b"/messages/content/file/file_data",
    b"/messages/content/input_audio/data",
    b"/input/content/image_url",
    b"/input/content/file_data",
    b"/input/output/image_url",
    b"/input/output/file_data",
];
/// Longer than any of those.
const PATH_BYTES: usize = 64;
/// A document's text may be in the same place, so this much has to look like base64 first.
const SAMPLE_BYTES: usize = 1024;

/// The size of a request's JSON, counting any that its strings hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    values: usize,
    containers: usize,
}

impl Tally {
    /// Counts JSON that is about to be parsed out of a string.
    pub fn add(&mut self, json: &str) -> Result<()> {
        let mut scanner = Scanner { tally: *self, ..Scanner::default() };
        json.bytes().try_for_each(|byte| scanner.see(byte).map(drop))?;
        *self = scanner.tally;
        Ok(())
    }
}

/// What a byte is.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    /// The quote before what may be an attachment.
    Opening,
    /// A part of an attachment, once its start has shown it to be one.
    Attachment,
    /// The quote that ends any string.
    Closing,
    Other,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    BetweenStrings,
    Key,
    Text,
    /// So many bytes into what may be an attachment.
    Sample(usize),
    Attachment,
}

struct Container {
    is_object: bool,
    path_bytes: usize,
}

/// It does not validate: what is not JSON is left for the parser to refuse.
#[derive(Default)]
pub struct Scanner {
    pub tally: Tally,
    open: Vec<Container>,
    path: Vec<u8>,
    place: Place,
    expects_key: bool,
    escaped: bool,
}

impl Scanner {
    /// Takes the next byte.
    pub fn see(&mut self, byte: u8) -> Result<Sight> {
        if self.place == Place::BetweenStrings {
            self.structure(byte)?;
            return Ok(if self.place == Place::Sample(0) { Sight::Opening } else { Sight::Other });
        }
        let was_escaped = self.escaped;
        self.escaped = byte == b'\\' && !was_escaped;
        match self.place {
            _ if byte == b'"' && !was_escaped => {
                self.place = Place::BetweenStrings;
                return Ok(Sight::Closing);
            }
            Place::Attachment => return Ok(Sight::Attachment),
            Place::Key => self.extend_path(byte),
            Place::Sample(seen) if !self.escaped => {
                let is_plain = byte.is_ascii_alphanumeric() || b"+=:;,.-_".contains(&byte);
                self.place = match byte == b'/' || (is_plain && !was_escaped) {
                    false => Place::Text,
                    true if seen < SAMPLE_BYTES => Place::Sample(seen + 1),
                    true => Place::Attachment,
                };
            }
            _ => {}
        }
        Ok(Sight::Other)
    }

    fn structure(&mut self, byte: u8) -> Result<()> {
        match byte {
            b'"' if std::mem::take(&mut self.expects_key) => {
                self.path.truncate(self.open.last().map_or(0, |object| object.path_bytes));
                self.extend_path(b'/');
                self.place = Place::Key;
            }
            b'"' if ATTACHMENTS.contains(&self.path.as_slice()) => self.place = Place::Sample(0),
            b'"' => self.place = Place::Text,
            b'{' | b'[' => {
                self.open.push(Container { is_object: byte == b'{', path_bytes: self.path.len() });
                self.tally.containers += 1;
                return self.begin_value();
            }
            b',' => return self.begin_value(),
            b'}' | b']' => self.path.truncate(self.open.pop().map_or(0, |last| last.path_bytes)),
            _ => {}
        }
        Ok(())
    }

    fn extend_path(&mut self, byte: u8) {
        if self.path.len() < PATH_BYTES {
            self.path.push(byte);
        }
    }

    fn begin_value(&mut self) -> Result<()> {
        use limits::{CONTAINERS, NESTING, VALUES};
        self.expects_key = self.open.last().is_some_and(|last| last.is_object);
        self.tally.values += 1;
        if self.open.len() > NESTING {
            let message = format!("the JSON is nested more than {NESTING} deep. Flatten it.");
            return Err(Failure::invalid(message));
        }
        if self.tally.values > VALUES || self.tally.containers > CONTAINERS {
            let message = format!(
                "the JSON has more than {VALUES} values, or {CONTAINERS} lists and objects. Shorten the conversation."
            );
            return Err(Failure::new(Kind::TooLarge, message));
        }
        Ok(())
    }
}

/// Replaces each escape of half a character. JavaScript makes them when it cuts a tool's output
/// short, and refusing one would end that conversation for good.
pub fn mend_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(skipped) = json.iter().skip(at).position(|&byte| byte == b'\\') {
        at += skipped;
        match (unit(json, at), unit(json, at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 6,
            (Some(0xd800..=0xdfff), _) => json[at..at + 6].copy_from_slice(b"\\ufffd"),
            _ => {}
        }
        at += 2;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn scanned(text: &str) -> Value {
        let mut scanner = Scanner::default();
        let is_kept = |&byte: &u8| scanner.see(byte).unwrap() != Sight::Attachment;
        let kept: Vec<u8> = text.bytes().filter(is_kept).collect();
        serde_json::from_slice(&kept).unwrap()
    }

    #[test]
    fn only_the_bytes_of_attachments_are_left_out() {
        let body = |image: &str| {
            let (base64, words) = ("QUJD/+".repeat(500), "a \"quoted\" ] line\\".repeat(500));
            json!({"messages": [{"content": [
                {"empty": {}, "source": {"data": image, "type": "base64"}},
                {"source": {"data": words}},
                {"input": {"source": {"data": base64}}, "text": base64},
                {"content": [{"source": {"data": image}}], "image_url": {"url": image}},
            ], "images": [image, image]}]})
        };
        let image = "QUJD/+".repeat(500);
        let (sent, kept) = (body(&image).to_string(), body(&image[..=SAMPLE_BYTES]));
        assert_eq!(scanned(&sent), kept);
        assert_eq!(scanned(&sent.replace('/', "\\/")), kept);
    }

    #[test]
    fn json_in_strings_adds_to_the_tally() {
        let half = format!("[{}0]", "0,".repeat(limits::VALUES / 2));
        let mut tally = Tally::default();
        tally.add(&half).unwrap();
        tally.add(&Value::from(half.as_str()).to_string()).unwrap();
        assert_eq!(tally.add(&half).unwrap_err().kind, Kind::TooLarge);
    }

    #[test]
    fn half_a_character_becomes_a_replacement() {
        let mut text =
            br#""\ud83d\ude00 \ud83d \ude00 \\ud83d \ud83d\ud83d\ude00 \ud83d""#.to_vec();
        mend_surrogates(&mut text);
        let text: String = serde_json::from_slice(&text).unwrap();
        assert_eq!(text, "😀 \u{fffd} \u{fffd} \\ud83d \u{fffd}😀 \u{fffd}");
    }
}
