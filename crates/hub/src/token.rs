//! The user's token for Hugging Face, from where huggingface_hub looks for it and in that order.

use std::{env, fs};

use crate::folders;

/// `uses_saved` allows the one that `hf auth login` saved.
pub(crate) fn find(uses_saved: bool) -> Option<String> {
    let given = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].map(|name| env::var(name).ok());
    let saved = || fs::read_to_string(folders::saved_token().filter(|_| uses_saved)?).ok();
    given.into_iter().flatten().find_map(cleaned).or_else(|| cleaned(saved()?))
}

/// None for what no header could carry.
fn cleaned(text: String) -> Option<String> {
    let token = text.trim();
    (!token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic())).then(|| token.into())
}
