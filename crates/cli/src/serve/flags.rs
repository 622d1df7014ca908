//! The flags of `serve`, which `launch` takes too.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use spillway_engine::Options;
use spillway_server::{IMAGE_BYTES, RESERVED_BYTES};

use crate::answer_flags::AnswerFlags;
use crate::arguments::{Load, State, count};
use crate::servers::Resources;
use crate::settings::Invocation;

const LOOPBACK: &str = "127.0.0.1";

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub load: Load,
    /// The address to listen on. Any but loopback needs --api-key or --no-api-key
    #[arg(long, env = "SPILLWAY_HOST", default_value = LOOPBACK)]
    pub host: String,
    /// 0 takes a free one [default: 8484, and a free one for launch]
    #[arg(long, env = "SPILLWAY_PORT")]
    pub port: Option<u16>,
    /// The key that clients must send
    #[arg(long, value_name = "KEY", env = "SPILLWAY_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Let anyone who can reach the address use the model, if no key is given
    #[arg(long)]
    pub no_api_key: bool,
    /// A name to answer to, besides localhost and addresses; * for any. Repeatable
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    pub allow_host: Vec<String>,
    /// A site whose pages may call the server, as in https://example.com; * for any. Repeatable
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    pub allow_origin: Vec<String>,
    /// A host whose image URLs are fetched; * for any. Repeatable
    #[arg(long, value_name = "HOST", value_parser = host_name, help_heading = "Images")]
    pub allow_image_host: Vec<String>,
    /// Conversations that decode in one batch
    #[arg(long, value_name = "N", value_parser = count(1, 16))]
    pub parallel: Option<usize>,
    /// Load another installed model when a request names it, in place of this one
    #[arg(long)]
    pub switch: bool,
    /// Without --memory, give the expert cache back after so long without a request; 0 is never
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    pub idle_release: u64,
    /// Also log the start of each question and answer, and errors that may quote a request
    #[arg(long)]
    pub log_text: bool,
    #[command(flatten)]
    pub state: State,
    #[command(flatten)]
    pub defaults: AnswerFlags,
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_bare = !text.is_empty() && !text.contains([':', '/']);
    is_bare.then(|| text.into()).ok_or("give only the name, as in desktop.local")
}

fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim_end_matches('/');
    let is_origin = text.split_once("://").is_some_and(|(_, site)| !site.contains(['/', '*']));
    (is_origin || text == "*")
        .then(|| text.into())
        .ok_or("give a scheme and a host without a path, as in http://localhost:3000")
}

impl Serve {
    /// The engine's options, with room for the server.
    pub fn options(&self) -> Options {
        let mut options = self.state.add_to(self.load.options());
        options.parallel = self.parallel;
        options.constraints = true;
        options.reserved_bytes = RESERVED_BYTES;
        options.image_file_bytes = IMAGE_BYTES as u64;
        options.idle_release =
            (self.idle_release > 0).then(|| Duration::from_secs(self.idle_release));
        options
    }

    /// What these flags ask for, besides the port and the flags for images.
    pub fn resources(&self) -> Resources {
        let mut resources = Resources::of(&self.options());
        let host = Some(&self.host).filter(|host| *host != LOOPBACK);
        host.into_iter().for_each(|host| resources.add_flag(format!("--host {host}")));
        for (flag, values) in [
            ("--allow-host", &self.allow_host),
            ("--allow-origin", &self.allow_origin),
            ("--allow-image-host", &self.allow_image_host),
        ] {
            values.iter().for_each(|value| resources.add_flag(format!("{flag} {value}")));
        }
        self.api_key.iter().for_each(|key| resources.add_choice("that --api-key", key));
        if self.switch {
            resources.add_flag("--switch".into());
        }
        if self.defaults != AnswerFlags::default() {
            resources.add_choice("the same flags for answers", &self.defaults);
        }
        resources
    }

    /// What clients call the model.
    pub fn model_name(&self, invocation: &Invocation) -> String {
        invocation.model_name().map_or_else(|| model_name(&self.load.model), String::from)
    }
}

/// A name on Hugging Face as it was given, or the last part of a path.
fn model_name(model: &Path) -> String {
    let path =
        model.file_name().map_or_else(|| model.canonicalize().unwrap_or_default(), Into::into);
    match path.file_name().filter(|_| model.exists()) {
        Some(name) => name.to_string_lossy().trim_end_matches(".gguf").into(),
        None => model.to_string_lossy().into(),
    }
}
