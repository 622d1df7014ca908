//! `spillway score`: perplexity and logits.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use serde_json::json;
use spillway_engine::{Model, TokenId};

use crate::arguments::Score;
use crate::output::{self, Bar};
use crate::usage::Usage;
use crate::{input, load};

pub fn score(arguments: &Score) -> Result<()> {
    check_outputs(arguments)?;
    let model = load::open(&arguments.load)?;
    let tokens = tokens(&model, arguments)?;
    let unwritable = |cause| {
        let path = arguments.logits_out.clone().unwrap_or_default();
        anyhow!(
            "cannot write the logits to {path:?}: {cause}. Free some space or choose another path."
        )
    };
    let mut session = load::start(&model, arguments.load.options(), tokens.len())?;
    let mut file =
        arguments.logits_out.as_deref().map(Logits::create).transpose().map_err(unwritable)?;
    if let Some(path) = &arguments.trace {
        session.start_trace(path)?;
    }

    let (mut bar, mut surprise, mut written) = (Bar::of_tokens("Scoring"), 0.0, Ok(()));
    session.score(&tokens, |position, logits| {
        bar.set(position as u64 + 1, tokens.len() as u64);
        if let Some(&next) = tokens.get(position + 1) {
            surprise += log_sum_exp(logits) - f64::from(logits[next as usize]);
        }
        if let Some(file) = file.as_mut().filter(|_| written.is_ok()) {
            written = file.write(logits);
        }
    })?;
    bar.clear();
    written.map_err(unwritable)?;
    session.finish_trace()?;

    // The first token has no prediction, so a single token has no perplexity.
    let perplexity = (surprise / (tokens.len() - 1) as f64).exp();
    if arguments.json {
        output::json(&json!({ "token_count": tokens.len(), "perplexity": perplexity }))
    } else {
        output::line(format_args!("{} tokens, perplexity {perplexity:.4}", tokens.len()))
    }
}

fn source(arguments: &Score) -> &Path {
    let path = arguments.text_file.as_ref().or(arguments.tokens_file.as_ref());
    path.expect("the parser requires one")
}

/// An output must not replace the input, or the other output.
fn check_outputs(arguments: &Score) -> Result<(), Usage> {
    let place = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    let mut taken = vec![place(source(arguments))];
    for path in [&arguments.logits_out, &arguments.trace].into_iter().flatten() {
        if taken.contains(&place(path)) && (path.is_file() || !path.exists()) {
            return Err(Usage(format!(
                "{path:?} is named twice, and would be overwritten. Choose another path."
            )));
        }
        taken.push(place(path));
    }
    Ok(())
}

fn tokens(model: &Model, arguments: &Score) -> Result<Vec<TokenId>> {
    let path = source(arguments);
    let text = input::file(path)?;
    input::check_length(model, text.len())?;
    let tokens = match arguments.text_file {
        Some(_) => model.tokenize(input::without_mark(&text))?,
        None => serde_json::from_str(input::without_mark(&text)).map_err(|cause| {
            anyhow!("{path:?} is not a JSON array of token ids: {cause}. Write it as [1, 2, 3].")
        })?,
    };
    if tokens.is_empty() {
        bail!("there is nothing to score. Give at least one token.");
    }
    Ok(tokens)
}

fn log_sum_exp(logits: &[f32]) -> f64 {
    let top = logits.iter().copied().fold(f32::MIN, f32::max);
    f64::from(top) + logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln()
}

/// The logits' file. It can be gigabytes, which must not pile up in the page cache.
struct Logits {
    file: File,
    cached_bytes: usize,
}

impl Logits {
    const MOST_CACHED_BYTES: usize = 4 << 20;

    fn create(path: &Path) -> io::Result<Self> {
        // A slip of the hand must not cost the user a model.
        let mut start = [0; 9];
        let is_model = path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && (start.starts_with(b"GGUF") || start.ends_with(b"\0\0\0\0{"));
        if is_model {
            return Err(io::Error::other("it would replace a model file"));
        }
        Ok(Self { file: File::create(path)?, cached_bytes: 0 })
    }

    fn write(&mut self, row: &[f32]) -> io::Result<()> {
        const { assert!(cfg!(target_endian = "little")) };
        self.file.write_all(bytemuck::cast_slice(row))?;
        self.cached_bytes += size_of_val(row);
        if self.cached_bytes >= Self::MOST_CACHED_BYTES {
            self.cached_bytes = 0;
            // A pipe refuses this, and has no pages to drop.
            let _ = spillway_store::pages::sync_and_drop(&self.file);
        }
        Ok(())
    }
}
