//! The commands' flags. Outside scripts rely on these spellings.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use spillway_engine::{
    Backend, CpuShare, Drafts, KeyValueBits, Options, Size, StateOptions, VisionOptions,
};

use crate::answer_flags::AnswerFlags;

pub const MODEL_HELP: &str = "A GGUF file, a Hugging Face or MLX folder, owner/name[:quant] or its address on Hugging Face, a short name, or a name from the settings file";

pub fn count(lowest: u64, highest: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(lowest..=highest)
}

/// No model has a longer context.
const MOST_TOKENS: u64 = 1 << 24;

#[derive(Args)]
pub struct Load {
    #[arg(help = MODEL_HELP)]
    pub model: PathBuf,
    /// The whole footprint, page cache included: 2.5GB, 2560MiB, 8g or 50%. It stays fixed
    #[arg(long, value_name = "SIZE", env = "SPILLWAY_MEMORY", help_heading = "Resources")]
    memory: Option<Size>,
    /// Without --memory: at most this, and less while other programs need it [default: 60% of what is free]
    #[arg(long, value_name = "SIZE", env = "SPILLWAY_MEMORY_LIMIT", help_heading = "Resources")]
    memory_limit: Option<Size>,
    /// The footprint on a discrete GPU [default: 90% of what is free on it]
    #[arg(long, value_name = "SIZE", env = "SPILLWAY_GPU_MEMORY", help_heading = "Resources")]
    gpu_memory: Option<Size>,
    /// The most tokens in a prompt and its answer [default: what the budget leaves room for]
    #[arg(long, value_name = "N", value_parser = count(1, MOST_TOKENS), env = "SPILLWAY_CONTEXT", help_heading = "Resources")]
    context: Option<usize>,
    /// Compute threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = count(1, 256), env = "SPILLWAY_THREADS", help_heading = "Resources")]
    threads: Option<usize>,
    /// auto, cpu, gpu or cuda; auto takes a GPU that passes a self-test and should beat the CPU
    #[arg(long, default_value = "auto", env = "SPILLWAY_BACKEND", help_heading = "Resources")]
    backend: Backend,
    /// 8 halves the memory of a long context, and changes the logits a little
    #[arg(long, value_name = "BITS", default_value = "16", value_parser = bits(), help_heading = "Resources")]
    kv_bits: KeyValueBits,
    #[command(flatten)]
    pub vision: Vision,
    /// The same model on another disk, to read experts from both. Repeatable
    #[arg(long, value_name = "PATH", help_heading = "Resources")]
    copy: Vec<PathBuf>,
    /// Tokens guessed ahead: auto, off, or 1 to 4 from the model's draft head. The output is the same
    #[arg(long, value_name = "N", default_value = "auto", help_heading = "Resources")]
    drafts: Drafts,
    #[command(flatten)]
    state_folder: StateFolder,
}

#[derive(Args)]
pub struct StateFolder {
    /// Where checkpoints of conversations and the findings of --backend auto are saved [default: in the user's cache folder]
    #[arg(long, value_name = "DIR", env = "SPILLWAY_STATE_DIR", help_heading = "Resources")]
    state_dir: Option<PathBuf>,
}

impl StateFolder {
    pub fn path(&self) -> Option<PathBuf> {
        let default = || Some(spillway_hub::Hub::from_environment().home?.join("state"));
        self.state_dir.clone().or_else(default)
    }
}

fn bits() -> impl TypedValueParser<Value = KeyValueBits> {
    let named =
        |name: String| if name == "8" { KeyValueBits::Eight } else { KeyValueBits::Sixteen };
    PossibleValuesParser::new(["16", "8"]).map(named)
}

impl Load {
    /// The budget, if it was given in bytes.
    pub fn budget_bytes(&self) -> Option<u64> {
        match self.memory.or(self.memory_limit)? {
            Size::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.memory = self.memory;
        options.memory_limit = self.memory_limit;
        options.copies.clone_from(&self.copy);
        options.gpu_memory = self.gpu_memory;
        options.context = self.context;
        options.threads = self.threads;
        options.backend = self.backend;
        options.key_value_bits = self.kv_bits;
        options.drafts = self.drafts;
        options.evidence_folder = self.state_folder.path();
        options
    }
}

#[derive(Args)]
pub struct Vision {
    /// Refuse images, and plan no memory for them
    #[arg(long, conflicts_with_all = ["mmproj", "image_tokens"], help_heading = "Images")]
    pub no_vision: bool,
    /// The vision tower of a GGUF [default: the mmproj file beside it]
    #[arg(long, value_name = "FILE", help_heading = "Images")]
    mmproj: Option<PathBuf>,
    /// The most tokens that an image becomes [default: 1024 for Qwen, 280 for Gemma]
    #[arg(long, value_name = "N", value_parser = count(64, 4096), help_heading = "Images")]
    image_tokens: Option<usize>,
}

impl Vision {
    pub fn options(&self) -> VisionOptions {
        let mut options = VisionOptions::default();
        (options.off, options.image_tokens) = (self.no_vision, self.image_tokens);
        options.mmproj.clone_from(&self.mmproj);
        options
    }
}

#[derive(Args)]
pub struct State {
    /// The most that the state folder holds [default: 10GB]
    #[arg(long, value_name = "SIZE", value_parser = disk_bytes, help_heading = "Checkpoints")]
    state_quota: Option<u64>,
    /// The most that is written to it in a day [default: 50GB]
    #[arg(long, value_name = "SIZE", value_parser = disk_bytes, help_heading = "Checkpoints")]
    state_daily_limit: Option<u64>,
    /// Neither read nor write the state folder
    #[arg(long, help_heading = "Checkpoints")]
    no_state: bool,
}

fn disk_bytes(text: &str) -> Result<u64, String> {
    match text.parse::<Size>().map_err(|error| error.to_string())? {
        Size::Bytes(bytes) => Ok(bytes),
        _ => Err("a share is not a size on disk. Write one such as 10GB.".into()),
    }
}

impl State {
    /// The [options](Load::options), with checkpoints in their folder unless that is turned off.
    pub fn add_to(&self, mut options: Options) -> Options {
        options.evidence_folder.take_if(|_| self.no_state);
        options.state = options.evidence_folder.clone().map(StateOptions::new).map(|mut state| {
            state.quota_bytes = self.state_quota.unwrap_or(state.quota_bytes);
            state.daily_limit_bytes = self.state_daily_limit.unwrap_or(state.daily_limit_bytes);
            state
        });
        options
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub load: Load,
    #[command(flatten)]
    pub state: State,
    /// What to answer. Piped input comes before it. `-` alone is standard input, even a terminal
    pub prompt: Vec<String>,
    /// Leave standard input unread, as in a script that keeps it open
    #[arg(long)]
    pub no_stdin: bool,
    /// Load the model here, even if a server of yours has it
    #[arg(long)]
    pub no_server: bool,
    /// Go on from this model's latest chat
    #[arg(long, conflicts_with = "raw")]
    pub r#continue: bool,
    /// Save neither the chat nor what is typed in it
    #[arg(long)]
    pub no_history: bool,
    /// A PNG, JPEG or WebP file to show before the prompt. Repeatable
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "no_vision"], help_heading = "Images")]
    pub image: Vec<PathBuf>,
    /// Continue the prompt as plain text, without the chat template
    #[arg(long, conflicts_with_all = ["system", "no_reasoning", "reasoning_effort", "reasoning_budget"])]
    pub raw: bool,
    /// Hold the answer to the JSON schema in this file
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    pub schema: Option<PathBuf>,
    /// Print one JSON object when the answer is done
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub answer: AnswerFlags,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub load: Load,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub load: Load,
    /// The length of the prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count(1, MOST_TOKENS))]
    pub prompt_tokens: usize,
    /// Tokens to decode after it
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(0, MOST_TOKENS))]
    pub decode_tokens: usize,
    /// Chooses the tokens
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Fill the caches first, with other tokens of the same lengths
    #[arg(long)]
    pub warm_up: bool,
    /// Fill the caches first, as an idle server does
    #[arg(long)]
    pub idle_start: bool,
    /// How many of a CUDA card's misses the CPU computes. The logits are the same
    #[arg(long, value_name = "SHARE", default_value = "auto", value_parser = cpu_share())]
    pub cpu_share: CpuShare,
    /// Copy experts to a CUDA card at no more than this a second, such as 12GB for a typical PC's bus
    #[arg(long, value_name = "SIZE", value_parser = bus_bytes)]
    pub bus: Option<u64>,
    /// Show the time of each phase. A GPU is waited for after every operation, which slows it
    #[arg(long)]
    pub profile: bool,
    /// Record each token's experts, for `replay`
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

fn bus_bytes(text: &str) -> Result<u64, String> {
    match text.parse() {
        Ok(Size::Bytes(bytes)) => Ok(bytes),
        _ => Err("write the bytes that it moves in a second, such as 12GB.".into()),
    }
}

fn cpu_share() -> impl TypedValueParser<Value = CpuShare> {
    PossibleValuesParser::new(["auto", "none", "half", "all"]).map(|name| match name.as_str() {
        "none" => CpuShare::None,
        "half" => CpuShare::Half,
        "all" => CpuShare::All,
        _ => CpuShare::Auto,
    })
}

#[derive(Args)]
pub struct Score {
    #[command(flatten)]
    pub load: Load,
    /// Text, to which no special tokens are added
    #[arg(long, value_name = "FILE", required_unless_present = "tokens_file")]
    pub text_file: Option<PathBuf>,
    /// A JSON array of token ids
    #[arg(long, value_name = "FILE", conflicts_with = "text_file")]
    pub tokens_file: Option<PathBuf>,
    /// Write one row of little-endian f32 logits for each token
    #[arg(long, value_name = "FILE")]
    pub logits_out: Option<PathBuf>,
    /// Record each token's experts, for `replay`
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Replay {
    /// A file from `bench --trace` or `score --trace`
    pub trace: PathBuf,
    /// Cache sizes, in experts [default: from a sixty-fourth of the experts to three quarters]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = count(1, 1 << 20))]
    pub slots: Vec<usize>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}
