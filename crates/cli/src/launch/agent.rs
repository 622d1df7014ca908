//! What each coding agent must be told in order to use this server and nothing else.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::{Map, Value, json};

use super::claude_flags;
use crate::serve::plain_name;

/// Under this, an agent waits for the server. It is within the range of a JavaScript timer.
const TIMEOUT_MILLISECONDS: u64 = 24 * 60 * 60 * 1000;

/// What the agents allow an answer when they know the model.
const MOST_ANSWER_TOKENS: usize = 32_000;

/// The keys of the agents' own services. No agent inherits them.
const REAL_KEYS: [&str; 7] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
    "OPENAI_API_KEY",
    "OPENCODE_API_KEY",
];

/// The key travels in the environment, since other users can read a command's arguments.
const KEY_VARIABLE: &str = "SPILLWAY_API_KEY";

#[derive(Clone, Copy, ValueEnum)]
pub enum Agent {
    Claude,
    Codex,
    Opencode,
}

/// A running server, as an agent needs to know it.
pub struct Target {
    /// With no slash at the end.
    pub url: String,
    pub key: String,
    pub model_name: String,
    pub context: usize,
    pub reads_images: bool,
}

impl Target {
    fn model(&self) -> String {
        plain_name(&self.model_name)
    }

    /// Agents keep this much of the context free, and compact their history to do so.
    fn answer_tokens(&self) -> usize {
        (self.context / 4).min(MOST_ANSWER_TOKENS)
    }
}

impl Agent {
    pub fn program(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::Opencode => "opencode",
        }
    }

    pub fn npm_package(self) -> &'static str {
        match self {
            Self::Claude => "@anthropic-ai/claude-code",
            Self::Codex => "@openai/codex",
            Self::Opencode => "opencode-ai",
        }
    }

    /// Room for its first prompt (see docs/agents.md), an answer, and about as much history again.
    pub fn least_context(self) -> usize {
        match self {
            Self::Claude => 65_536,
            Self::Codex | Self::Opencode => 32_768,
        }
    }

    /// `arguments` are the user's, and come last.
    pub fn point(
        self,
        command: &mut Command,
        target: &Target,
        arguments: &[OsString],
    ) -> Result<()> {
        for name in REAL_KEYS {
            command.env_remove(name);
        }
        match self {
            Self::Claude => claude(command, target, arguments),
            Self::Codex => codex(command, target),
            Self::Opencode => opencode(command, target)?,
        }
        command.args(arguments);
        Ok(())
    }
}

fn claude(command: &mut Command, target: &Target, arguments: &[OsString]) {
    for cloud in ["BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "GATEWAY"] {
        command.env_remove(format!("CLAUDE_CODE_USE_{cloud}"));
    }
    for tier in ["FABLE", "OPUS", "SONNET", "HAIKU"] {
        command.env(format!("ANTHROPIC_DEFAULT_{tier}_MODEL"), target.model());
    }
    command.env_remove("ANTHROPIC_UNIX_SOCKET").envs([
        ("ANTHROPIC_BASE_URL", target.url.clone()),
        // Unlike an API key, this needs no approval, which Claude Code would write down.
        ("ANTHROPIC_AUTH_TOKEN", target.key.clone()),
        ("ANTHROPIC_MODEL", target.model()),
        ("ANTHROPIC_SMALL_FAST_MODEL", target.model()),
        ("CLAUDE_CODE_SUBAGENT_MODEL", target.model()),
    ]);
    let limits = [
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", target.context.to_string()),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", target.answer_tokens().to_string()),
        ("API_TIMEOUT_MS", TIMEOUT_MILLISECONDS.to_string()),
        ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", TIMEOUT_MILLISECONDS.to_string()),
    ];
    // The same variables in the user's settings.json would win over the environment.
    command.args(claude_flags::flags(arguments, &limits)).envs(limits);
    command.envs([
        // Otherwise an address or a key in the user's settings.json wins over the environment.
        ("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1"),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
        ("CLAUDE_ENABLE_STREAM_WATCHDOG", "0"),
        ("API_FORCE_IDLE_TIMEOUT", "0"),
        // A tool that is found later joins the list, and so changes the start of the prompt.
        ("ENABLE_TOOL_SEARCH", "false"),
        // A suggestion costs an answer after every turn.
        ("CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION", "false"),
    ]);
}

fn codex(command: &mut Command, target: &Target) {
    // These JSON values are TOML too.
    let settings = [
        ("model_provider", json!("spillway")),
        ("model_providers.spillway.name", json!("Spillway")),
        ("model_providers.spillway.base_url", json!(format!("{}/v1", target.url))),
        ("model_providers.spillway.wire_api", json!("responses")),
        ("model_providers.spillway.env_key", json!(KEY_VARIABLE)),
        ("model_providers.spillway.stream_idle_timeout_ms", json!(TIMEOUT_MILLISECONDS)),
        ("model", json!(target.model())),
        ("review_model", json!(target.model())),
        ("model_context_window", json!(target.context)),
        ("model_auto_compact_token_limit", json!(target.context - target.answer_tokens())),
        ("web_search", json!("disabled")),
        ("analytics.enabled", json!(false)),
        ("check_for_update_on_startup", json!(false)),
    ];
    for (name, value) in settings {
        command.arg("-c").arg(format!("{name}={value}"));
    }
    command.env(KEY_VARIABLE, &target.key);
}

fn opencode(command: &mut Command, target: &Target) -> Result<()> {
    const SETTINGS: &str = "OPENCODE_CONFIG_CONTENT";
    let mut settings: Map<String, Value> = match env::var(SETTINGS) {
        Ok(own) if !own.trim().is_empty() => serde_json::from_str(&own).with_context(|| {
            format!("{SETTINGS} is not a plain JSON object. Make it one, or unset it.")
        })?,
        _ => Map::new(),
    };
    let limit = json!({"context": target.context, "output": target.answer_tokens()});
    // Unless it is told otherwise, opencode leaves images out of its requests.
    let inputs = if target.reads_images { &["text", "image"][..] } else { &["text"] };
    let modalities = json!({"input": inputs, "output": ["text"]});
    let facts =
        json!({"limit": limit, "attachment": target.reads_images, "modalities": modalities});
    let provider = json!({
        "name": "Spillway",
        "npm": "@ai-sdk/openai-compatible",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": format!("{}/v1", target.url), "timeout": false},
        "models": {target.model(): facts},
    });
    let model = json!(format!("spillway/{}", target.model()));
    let ours = [
        ("provider", json!({"spillway": provider})),
        ("enabled_providers", json!(["spillway"])),
        ("model", model.clone()),
        ("small_model", model),
    ];
    settings.extend(ours.map(|(name, value)| (name.to_owned(), value)));
    command.env(SETTINGS, Value::Object(settings).to_string()).env(KEY_VARIABLE, &target.key);
    command.envs([("OPENCODE_DISABLE_AUTOUPDATE", "1"), ("OPENCODE_DISABLE_MODELS_FETCH", "1")]);
    Ok(())
}
