//! Reading values as models write them: JSON with its usual slips, and Gemma's notation.
//!
//! A slip is mended only where the text has one reading.

use serde_json::{Map, Value};

use crate::syntax::{Call, GEMMA_QUOTE};

const MAX_DEPTH: usize = 64;
/// Longer than anything that may turn out to close one of Gemma's strings: `"}<tool_call|>`.
const GEMMA_ENDING_BYTES: usize = 16;

/// Why no call was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    /// The text so far does not decide it.
    More,
    /// It never began as one.
    NoCall,
    /// It began as one, and its meaning is not plain.
    Broken,
}

pub(super) type Read<T> = Result<T, Stop>;

/// Whether the answer goes on after the text that is being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Open,
    /// A limit has cut it short.
    Cut,
    /// The model has ended it.
    Whole,
}

#[derive(Clone)]
pub(super) struct Reader<'a> {
    pub rest: &'a str,
    pub ending: Ending,
    /// Something was read that the syntax does not allow.
    pub has_slipped: bool,
    /// An object ended without its brace.
    pub lacks_brace: bool,
    /// In Gemma's notation, the arguments whose text had no quotes. `None` in JSON.
    pub unquoted: Option<Vec<String>>,
    /// The key under which the family's calls in JSON have their arguments.
    pub arguments_key: &'static str,
    /// After [`Stop::More`], the value that was being read, as far as it is plain.
    pub partial_value: Option<Value>,
    /// The same for the call that it belongs to.
    pub partial_call: Option<Call>,
}

/// Whether a key can stand without quotes.
pub(crate) fn is_plain_key(key: &str) -> bool {
    !key.is_empty() && key.trim() == key && !key.contains(ends_key)
}

fn ends_key(character: char) -> bool {
    ":={}[](),\"'<\n".contains(character)
}

/// A text that is one value and nothing else.
pub(super) fn whole_value(text: &str) -> Option<Value> {
    let mut reader = Reader::new(text, Ending::Whole);
    let value = reader.value(0).ok()?;
    (reader.rest.trim().is_empty() && !reader.lacks_brace).then_some(value)
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str, ending: Ending) -> Self {
        Self {
            rest: text,
            ending,
            has_slipped: false,
            lacks_brace: false,
            unquoted: None,
            arguments_key: "arguments",
            partial_value: None,
            partial_call: None,
        }
    }

    /// The next character after any white space, or `None` at the end of a whole answer.
    pub fn peek(&mut self) -> Read<Option<char>> {
        self.rest = self.rest.trim_start();
        match self.rest.chars().next() {
            None if self.ending != Ending::Whole => Err(Stop::More),
            next => Ok(next),
        }
    }

    /// Whether this comes next, after any white space.
    pub fn sees(&mut self, expected: &str) -> Read<bool> {
        self.rest = self.rest.trim_start();
        match self.rest.starts_with(expected) {
            false if self.ending != Ending::Whole && expected.starts_with(self.rest) => {
                Err(Stop::More)
            }
            found => Ok(found),
        }
    }

    pub fn skip(&mut self, expected: &str) -> Read<bool> {
        let found = self.sees(expected)?;
        if found {
            self.rest = &self.rest[expected.len()..];
        }
        Ok(found)
    }

    pub fn skip_any(&mut self, choices: &[&str]) -> Read<bool> {
        for choice in choices {
            if self.skip(choice)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes the text up to a character that ends it, or to the end of a whole answer.
    pub fn until(&mut self, is_end: impl Fn(char) -> bool) -> Read<&'a str> {
        let end = self.rest.find(is_end);
        let (text, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        if end.is_none() && self.ending != Ending::Whole { Err(Stop::More) } else { Ok(text) }
    }

    /// The text has run out in the middle of something.
    pub fn ran_out(&mut self) -> Stop {
        self.rest = &self.rest[self.rest.len()..];
        if self.ending == Ending::Whole { Stop::Broken } else { Stop::More }
    }

    pub fn value(&mut self, depth: usize) -> Read<Value> {
        if depth > MAX_DEPTH {
            Err(Stop::Broken)
        } else if let Some(text) = self.string()? {
            Ok(text.into())
        } else if self.skip("{")? {
            self.members("}", depth).map(Value::Object)
        } else if self.skip("[")? {
            let mut items = Vec::new();
            let read = self.add_items(&mut items, depth);
            items.extend(self.partial_value.take());
            self.whole_or_partial(read, items).map(Value::Array)
        } else {
            scalar(self.until(|c| ",}])<\n".contains(c))?).ok_or(Stop::Broken)
        }
    }

    fn add_items(&mut self, items: &mut Vec<Value>, depth: usize) -> Read<()> {
        while !self.skip("]")? {
            items.push(self.value(depth + 1)?);
            if !self.skip(",")? && !self.sees("]")? {
                return Err(Stop::Broken);
            }
        }
        Ok(())
    }

    fn whole_or_partial<T: Into<Value>>(&mut self, read: Read<()>, value: T) -> Read<T> {
        let Err(stop) = read else { return Ok(value) };
        self.partial_value = (stop == Stop::More).then(|| value.into());
        Err(stop)
    }

    /// The members so far of an object that the text ran out in.
    pub fn partial_members(&mut self) -> Option<Map<String, Value>> {
        self.partial_value.take()?.as_object_mut().map(std::mem::take)
    }

    /// The rest of an object, up to and including `end`.
    pub fn members(&mut self, end: &str, depth: usize) -> Read<Map<String, Value>> {
        let mut members = Map::new();
        let read = self.add_members(&mut members, end, depth);
        self.whole_or_partial(read, members)
    }

    fn add_members(
        &mut self,
        members: &mut Map<String, Value>,
        end: &str,
        depth: usize,
    ) -> Read<()> {
        while !self.skip(end)? {
            let key = self.key()?;
            let before = self.rest;
            let value = match self.value(depth + 1) {
                Err(Stop::Broken) if depth == 0 => self.unquoted_text(before, &key)?.into(),
                Err(Stop::More) => {
                    members.extend(self.partial_value.take().map(|value| (key, value)));
                    return Err(Stop::More);
                }
                value => value?,
            };
            members.insert(key, value);
            let gap = &self.rest[..self.rest.len() - self.rest.trim_start().len()];
            if self.skip(",")? || self.sees(end)? {
                continue;
            }
            self.has_slipped = true;
            match self.peek()? {
                Some('"') if gap.contains('\n') => {}
                None => return self.without_brace(),
                Some('<') if self.sees_closing_tag()? => return self.without_brace(),
                Some(_) => return Err(Stop::Broken),
            }
        }
        Ok(())
    }

    fn without_brace(&mut self) -> Read<()> {
        self.lacks_brace = true;
        Ok(())
    }

    fn sees_closing_tag(&mut self) -> Read<bool> {
        let tags = [
            "</tool_call>",
            "</function>",
            "<tool_call|>",
            "<|call|>",
            "<|end|>",
            "<|end_message|>",
        ];
        self.clone().skip_any(&tags)
    }

    /// A key and the sign after it.
    pub fn key(&mut self) -> Read<String> {
        let key = if self.skip(GEMMA_QUOTE)? {
            let (key, rest) = self.rest.split_once(GEMMA_QUOTE).ok_or_else(|| self.ran_out())?;
            self.rest = rest;
            key.into()
        } else if let Some(key) = self.string()? {
            key
        } else {
            self.has_slipped |= self.unquoted.is_none();
            let key = self.until(ends_key)?.trim();
            (!key.is_empty()).then(|| key.into()).ok_or(Stop::Broken)?
        };
        if self.skip_any(&[":", "="])? { Ok(key) } else { Err(Stop::Broken) }
    }

    /// A string in any kind of quotes, if one comes next.
    pub fn string(&mut self) -> Read<Option<String>> {
        if self.skip(GEMMA_QUOTE)? {
            let body = self.rest;
            return self.delimited().map(Some).inspect_err(|_| {
                let text = body.split(GEMMA_QUOTE).next().unwrap_or(body).trim_end();
                let end = text.floor_char_boundary(text.len().saturating_sub(GEMMA_ENDING_BYTES));
                self.partial_value = Some(text[..end].into());
            });
        }
        let Some(quote @ ('"' | '\'')) = self.peek()? else { return Ok(None) };
        self.has_slipped |= quote == '\'' || self.unquoted.is_some();
        self.rest = &self.rest[1..];
        let mut text = String::new();
        let read = self.add_quoted(&mut text, quote);
        let text = self.whole_or_partial(read, text)?;
        // Gemma may close a string twice, in both ways.
        if self.unquoted.is_some() && self.clone().sees(GEMMA_QUOTE)? {
            self.skip(GEMMA_QUOTE)?;
        }
        Ok(Some(text))
    }

    fn add_quoted(&mut self, text: &mut String, quote: char) -> Read<()> {
        let is_gemma = self.unquoted.is_some();
        let (mut has_control, mut has_raw_backslash) = (false, false);
        loop {
            let rest = self.rest;
            let plain = self.until(|c| c == quote || c == '\\' || (is_gemma && c == '<'));
            text.push_str(plain.unwrap_or(rest));
            plain?;
            let mut characters = self.rest.chars();
            match characters.next().ok_or_else(|| self.ran_out())? {
                '<' if self.sees(GEMMA_QUOTE)? => break,
                '<' => text.push('<'),
                '\\' => match characters.next().ok_or_else(|| self.ran_out())? {
                    plain @ ('"' | '\\' | '/' | '\'') => text.push(plain),
                    letter @ ('b' | 'f' | 'n' | 'r' | 't') => {
                        has_control = true;
                        let codes = "\u{8}\u{c}\n\r\t".chars();
                        text.extend(
                            "bfnrt"
                                .chars()
                                .zip(codes)
                                .find_map(|(name, code)| (name == letter).then_some(code)),
                        );
                    }
                    'u' if self.rest.get(2..6).is_some_and(is_hex) => {
                        text.push(self.code_point()?);
                        continue;
                    }
                    'u' if self.ending != Ending::Whole && is_hex(characters.as_str()) => {
                        return Err(self.ran_out());
                    }
                    other => {
                        has_raw_backslash = true;
                        text.extend(['\\', other]);
                    }
                },
                _ => {
                    self.rest = characters.as_str();
                    break;
                }
            }
            self.rest = characters.as_str();
        }
        self.has_slipped |= has_raw_backslash;
        // Where `\d` stands for itself, so may `\n`: as in `C:\dir\new`.
        if has_raw_backslash && has_control { Err(Stop::Broken) } else { Ok(()) }
    }

    /// Reads `\uXXXX`, or the pair of them that makes a character.
    fn code_point(&mut self) -> Read<char> {
        for bytes in [6, 12] {
            let Some(escapes) = self.rest.get(..bytes) else { continue };
            if let Ok(character) = serde_json::from_str(&format!("\"{escapes}\"")) {
                self.rest = &self.rest[bytes..];
                return Ok(character);
            }
        }
        Err(if self.rest.len() < 12 { self.ran_out() } else { Stop::Broken })
    }

    /// The rest of one of Gemma's strings, which has no escapes. Its text may mention the delimiter
    /// or hold whole strings, so it ends only where a value can.
    fn delimited(&mut self) -> Read<String> {
        let (body, mut is_nested) = (self.rest, false);
        for (at, _) in body.match_indices(GEMMA_QUOTE) {
            if std::mem::take(&mut is_nested) {
                continue;
            }
            self.rest = &body[at + GEMMA_QUOTE.len()..];
            let mut after = self.clone();
            if after.peek()?.is_none_or(|c| ",}])".contains(c)) || after.sees_closing_tag()? {
                return Ok(body[..at].into());
            } else if after.sees(GEMMA_QUOTE)? {
                return Err(Stop::Broken);
            }
            is_nested = body[..at].ends_with([':', '[', ',']);
        }
        let stop = self.ran_out();
        // The answer's last string may lack its delimiter, if nothing in it could be an argument.
        let text = body.trim_end();
        let text = text.strip_suffix("<tool_call|>").unwrap_or(text).strip_suffix('}');
        let is_plain = |text: &&str| {
            stop == Stop::Broken
                && !text.contains(['{', '}'])
                && !text.contains(GEMMA_QUOTE)
                && !text.split_once(',').is_some_and(|(_, later)| later.contains(':'))
        };
        let text = text.filter(is_plain).ok_or(stop)?;
        (self.rest, self.has_slipped) = (&body[text.len()..], true);
        let has_odd_quote = text.matches('"').count() % 2 == 1;
        Ok(text.strip_suffix('"').filter(|_| has_odd_quote).unwrap_or(text).into())
    }

    /// Reads an argument of Gemma's again, from `start`, as text that has no opening quote.
    fn unquoted_text(&mut self, start: &'a str, key: &str) -> Read<&'a str> {
        if self.unquoted.is_none() || start.trim_start().starts_with(['<', '"', '\'', '{', '[']) {
            return Err(Stop::Broken);
        }
        (self.rest, self.has_slipped) = (start, true);
        let text = self.until(|c| ",{}[]()<\"".contains(c))?.trim();
        let is_closed = self.skip(GEMMA_QUOTE)? || self.rest.starts_with([',', '}']);
        self.unquoted.iter_mut().for_each(|keys| keys.push(key.into()));
        if is_closed && !text.is_empty() { Ok(text) } else { Err(Stop::Broken) }
    }
}

fn is_hex(digits: &str) -> bool {
    digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// A number, a truth value or null. Some templates show the model Python's spelling.
fn scalar(word: &str) -> Option<Value> {
    match word.trim() {
        "true" | "True" | "TRUE" => Some(true.into()),
        "false" | "False" | "FALSE" => Some(false.into()),
        "null" | "None" | "NULL" => Some(Value::Null),
        number => {
            let value: serde_json::Number = number.parse().ok()?;
            // A float would lose the last digits of an integer beyond 64 bits.
            let is_lossy = value.is_f64() && !number.contains(['.', 'e', 'E']) && number != "-0";
            Some(if is_lossy { number.into() } else { value.into() })
        }
    }
}
