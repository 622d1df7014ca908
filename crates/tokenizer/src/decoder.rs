/// Turns the bytes of successive tokens into text, holding back a character until it is whole.
///
/// Bytes that cannot be UTF-8 become U+FFFD, as `String::from_utf8_lossy` would make of the whole.
#[derive(Debug, Default)]
pub struct TextDecoder {
    pending: Vec<u8>,
    text: String,
}

impl TextDecoder {
    /// Takes a token's bytes and returns the text that they complete, which may be empty.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.text.clear();
        self.pending.extend_from_slice(bytes);
        let mut held = 0;
        let mut chunks = self.pending.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.text.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    held = chunk.invalid().len();
                }
                Err(_) => self.text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.pending.drain(..self.pending.len() - held);
        &self.text
    }

    /// Whether the bytes so far stop inside a character.
    pub fn is_inside_character(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Ends the text: U+FFFD if it stopped inside a character, otherwise nothing.
    pub fn finish(&mut self) -> &'static str {
        let rest = if self.pending.is_empty() { "" } else { "\u{fffd}" };
        self.pending.clear();
        rest
    }
}
