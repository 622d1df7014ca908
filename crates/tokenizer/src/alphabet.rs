//! How vocabulary files spell the bytes of a token.

const SPACE_MARK: char = '▁';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alphabet {
    /// GPT-2's: one printable character for each byte. Merging starts from bytes.
    Bytes,
    /// Gemma's: plain text with `▁` for a space. Merging starts from characters, and a character
    /// without a token falls back to tokens spelled `<0xHH>`.
    Characters,
}

impl Alphabet {
    /// Appends the bytes that `spelling` stands for. Returns false, and appends nothing, when no
    /// text is spelled that way.
    pub fn decode(self, spelling: &str, bytes: &mut Vec<u8>) -> bool {
        let start = bytes.len();
        for character in spelling.chars() {
            match (self, character, byte_of(character)) {
                (Self::Characters, SPACE_MARK, _) => bytes.push(b' '),
                (Self::Characters, _, _) if character != ' ' => {
                    bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                }
                (Self::Bytes, _, Some(byte)) => bytes.push(byte),
                _ => {
                    bytes.truncate(start);
                    return false;
                }
            }
        }
        true
    }

    /// The byte that a fallback token stands for.
    pub fn fallback_byte(self, spelling: &str) -> Option<u8> {
        let digits = spelling.strip_prefix("<0x")?.strip_suffix('>')?;
        let is_fallback = self == Self::Characters && digits.len() == 2;
        u8::from_str_radix(digits, 16).ok().filter(|_| is_fallback)
    }
}

/// The model sees a space and its mark as the same character. Tokens are held with spaces.
pub(crate) fn unmark_spaces(text: &str) -> String {
    text.replace(SPACE_MARK, " ")
}

/// Printable Latin-1 stands for itself; the other 68 bytes follow U+00FF in order.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
