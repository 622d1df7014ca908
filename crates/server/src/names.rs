//! Which model a request means by a name.

use crate::App;
use crate::failure::{Failure, Kind, Result};

/// No model's name is longer.
const MOST_BYTES: usize = 256;

/// The listed name. Clients send names such as `gpt-4` for whatever is there, so the current model
/// answers to any name, unless it is another's, or nearly an installed one.
pub fn meant<'a>(app: &'a App, name: Option<&str>) -> Result<&'a str> {
    let current = &app.settings.model_name;
    let Some((library, name)) = app.choices().zip(name) else { return Ok(current) };
    if let Some(listed) = library.listed_name(name) {
        return Ok(listed);
    }
    let mut near = library.spellings();
    near.retain(|known| name.len() <= MOST_BYTES && is_near(name, known));
    if near.is_empty() {
        return Ok(current);
    }
    let near = near.join("' or '");
    let message = format!(
        "model '{name}' not found. Did you mean '{near}'? To add a model, run `spillway pull` and restart the server."
    );
    Err(Failure::new(Kind::NotFound, message))
}

/// Whether two names differ only by an owner, a tag, punctuation, a slip of typing, or last words.
fn is_near(one: &str, other: &str) -> bool {
    let mut stems = [one, other].map(|name| {
        let untagged = name.split([':', '@']).next().unwrap_or(name);
        untagged.rsplit('/').next().unwrap_or(untagged).to_lowercase()
    });
    stems.sort_by_key(String::len);
    let [short, long] =
        stems.each_ref().map(|stem| stem.replace(|c: char| !c.is_alphanumeric(), ""));
    let more = stems[1].strip_prefix(&stems[0]);
    // A short name is soon another: `gpt-4o` is two letters from `gpt-oss`.
    let slips = match short.len().max(long.len()) {
        0..5 => 0,
        5..9 => 1,
        _ => 2,
    };
    (!short.is_empty() && strsim::osa_distance(&short, &long) <= slips)
        || (short.len() >= 4 && more.is_some_and(|more| !more.starts_with(char::is_alphabetic)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_are_near_and_other_providers_names_are_not() {
        let known = ["qwen3.6", "gpt-oss", "granite", "unsloth/gemma-4-26B-A4B-it-GGUF:Q4_K_M"];
        let is_missed = |name| known.iter().any(|known| is_near(name, known));
        let slips = "qwen3.5 qwen36 qwen qwen3.6:Q8_0 qwen3.6-35b gptoss gpt-oss:120b granit \
            grnaite ollama/granite gemma-4-26b-a4b-it unsloth/gemma-4-26B-A4B-it-GGUF:Q8_0";
        let others = "gpt-4 gpt-4o gpt-5-codex gpt o3 claude-haiku-4-5 default llama3 : / ";
        assert_eq!(slips.split(' ').find(|name| !is_missed(name)), None);
        assert_eq!(others.split(' ').find(|name| is_missed(name)), None);
    }
}
