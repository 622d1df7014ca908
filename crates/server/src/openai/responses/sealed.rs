//! Reasoning that a client sends back as it got it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// Opens `encrypted_content`, whose rest is the reasoning in base64. It is no secret: the same text
/// goes out beside it.
const SEALED_V1: &str = "spillway1.";

pub fn seal(reasoning: &str) -> String {
    format!("{SEALED_V1}{}", STANDARD.encode(reasoning))
}

/// None for another server's.
pub fn unseal(sealed: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(sealed.strip_prefix(SEALED_V1)?).ok()?).ok()
}
