mod prompts;
mod splitter;
mod transformers;

use std::io::Write;
use std::path::{Path, PathBuf};

use spillway_tokenizer::Tokenizer;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn tokenizer() -> Tokenizer {
    Tokenizer::from_folder(&root().join("fixtures/tokenizers/qwen35")).unwrap()
}

/// A model's own file, which the repository does not hold.
fn read_or_skip(path: &Path) -> Option<String> {
    let skip = |_: &_| drop(writeln!(std::io::stderr(), "skipped: no {}", path.display()));
    std::fs::read_to_string(path).inspect_err(skip).ok()
}

fn shared_template(name: &str) -> Option<String> {
    read_or_skip(&root().join("../shared/models").join(name))
}
