//! The engine's errors as users read them. They set its options with the command's flags.

use spillway_engine::{Error, Fix, Setting};

/// The error's line, with flags in place of the library's fields.
pub fn with_flags(error: &Error) -> String {
    error.worded(flag, words)
}

fn flag(setting: Setting) -> String {
    let name = match setting {
        Setting::Memory => "memory",
        Setting::MemoryLimit => "memory-limit",
        Setting::GpuMemory => "gpu-memory",
        Setting::Context => "context",
        Setting::Threads => "threads",
        Setting::Backend => "backend",
        Setting::KeyValueBits => "kv-bits",
        Setting::Parallel => "parallel",
        Setting::Drafts => "drafts",
        Setting::StateFolder => "state-dir",
        Setting::StateQuota => "state-quota",
        Setting::StateDailyLimit => "state-daily-limit",
        Setting::VisionOff => "no-vision",
        Setting::Mmproj => "mmproj",
        Setting::ImageTokens => "image-tokens",
        _ => return setting.to_string(),
    };
    format!("--{name}")
}

fn words(fix: &Fix) -> String {
    match *fix {
        Fix::Set(setting, ref value) => format!("use {} {value}", flag(setting)),
        Fix::ShorterContext { tokens, ref budget } => {
            format!("use --context {tokens} with {budget}")
        }
        Fix::Lower(Setting::Threads) => "use fewer --threads".into(),
        Fix::Lower(setting) => format!("use a smaller {}", flag(setting)),
        Fix::Raise(setting) => format!("use a larger {}", flag(setting)),
        Fix::Unset(setting) => format!("leave out {}", flag(setting)),
        Fix::Path(Setting::Mmproj) => "give the file with --mmproj".into(),
        Fix::Path(setting) => format!("choose another {}", flag(setting)),
        Fix::RawPrompt => "use --raw".into(),
        _ => fix.to_string(),
    }
}
