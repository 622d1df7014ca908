//! Finding the template among a model's files.

use std::path::Path;

use serde::Deserialize;
use spillway_formats::{Metadata, read_text};

use crate::Error;
use crate::error::excerpt;

/// The longest templates in use have 20 KB.
pub(crate) const MAX_TEMPLATE_BYTES: usize = 1 << 20;
const MAX_CONFIG_BYTES: usize = 16 << 20;

/// A model's template, and the one that it may keep apart for conversations with tools.
pub(crate) struct Sources {
    pub default: String,
    pub tool_use: Option<String>,
}

#[derive(Deserialize)]
struct Config {
    chat_template: Option<Entry>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template is neither text nor a list of named templates")]
enum Entry {
    One(String),
    Named(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

/// For a model that has none. Ollama's prompts are written by Go code, and DeepSeek's by Python.
fn own_template(architecture: &str) -> Option<&'static str> {
    match architecture {
        "deepseek4" | "deepseek_v4" => Some(include_str!("../templates/deepseek-v4.jinja")),
        "deepseek41" | "deepseek_v41" => Some(include_str!("../templates/deepseek-v4.1.jinja")),
        "gemma4" => Some(include_str!("../templates/gemma4.jinja")),
        "gpt-oss" | "gptoss" => Some(include_str!("../templates/gpt-oss.jinja")),
        "qwen35moe" => Some(include_str!("../templates/qwen35.jinja")),
        _ => None,
    }
}

impl Sources {
    pub fn from_gguf(metadata: &Metadata) -> Result<Self, Error> {
        let template = |key| metadata.string(key).filter(|text| !text.is_empty()).map(String::from);
        let own = || own_template(metadata.string("general.architecture")?).map(String::from);
        Ok(Self {
            default: template("tokenizer.chat_template").or_else(own).ok_or(Error::Missing)?,
            tool_use: template("tokenizer.chat_template.tool_use"),
        })
    }

    /// Only DeepSeek publishes chat models without a template. Any other such folder is a base model.
    pub fn from_model_folder(folder: &Path, model_type: &str) -> Result<Self, Error> {
        match Self::from_folder(folder) {
            Err(Error::Missing) if model_type.starts_with("deepseek_") => {
                let default = own_template(model_type).ok_or(Error::Missing)?.into();
                Ok(Self { default, tool_use: None })
            }
            found => found,
        }
    }

    /// The files are tried in the order that transformers prefers them.
    pub fn from_folder(folder: &Path) -> Result<Self, Error> {
        let read = |name: &str, limit_bytes| {
            let path = folder.join(name);
            path.symlink_metadata().ok().map(|_| read_text(&path, limit_bytes)).transpose()
        };
        if let Some(default) = read("chat_template.jinja", MAX_TEMPLATE_BYTES)? {
            let tool_use = read("additional_chat_templates/tool_use.jinja", MAX_TEMPLATE_BYTES)?;
            return Ok(Self { default, tool_use });
        }
        for name in ["tokenizer_config.json", "chat_template.json"] {
            let Some(text) = read(name, MAX_CONFIG_BYTES)? else { continue };
            let config: Config = serde_json::from_str(&text)
                .map_err(|error| Error::Unusable(format!("{name}: {}", excerpt(error))))?;
            match config.chat_template {
                None => {}
                Some(Entry::One(default)) => return Ok(Self { default, tool_use: None }),
                Some(Entry::Named(all)) => {
                    let named = |name| all.iter().find(|each| each.name == name);
                    let default = named("default").ok_or_else(|| {
                        Error::Unusable(format!("{name} lists no template named `default`"))
                    })?;
                    let tool_use = named("tool_use").map(|each| each.template.clone());
                    return Ok(Self { default: default.template.clone(), tool_use });
                }
            }
        }
        Err(Error::Missing)
    }
}
