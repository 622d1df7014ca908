//! `spillway completions` and `spillway manual`, both made from the arguments.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::command::Arguments;

const ENDING: &str = r#".SH ENVIRONMENT
Besides the variables that stand for flags:
.TP
.B SPILLWAY_HOME
Where models and checkpoints are kept.
.TP
.BR HF_TOKEN ", " HF_ENDPOINT ", " HF_HUB_OFFLINE
The token for Hugging Face, a mirror of it, and 1 to forbid downloads.
.TP
.B NO_COLOR
Turns colours off.
.SH FILES
.TP
.I ~/.config/spillway/config.toml
Saved settings, whose keys are the flags of run and serve. XDG_CONFIG_HOME moves it.
.TP
.I ~/.local/state/spillway
Saved chats, and a file for each running server. XDG_STATE_HOME moves it.
.SH "EXIT STATUS"
0 when done, 1 on failure, and 2 for bad usage.
"#;

pub fn completions(shell: Shell) -> Result<()> {
    // The generator would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "spillway", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// One page, with a section for each command.
pub fn manual() -> Result<()> {
    let mut command = Arguments::command().disable_help_subcommand(true);
    command.build();
    let (whole, mut page) = (Man::new(command.clone()), Vec::new());
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    for command in command.get_subcommands() {
        let (part, mut text) = (Man::new(command.clone()), Vec::new());
        part.render_synopsis_section(&mut text)?;
        part.render_description_section(&mut text)?;
        part.render_options_section(&mut text)?;
        let (name, text) = (command.get_name().to_uppercase(), String::from_utf8(text)?);
        write!(page, ".SH \"SPILLWAY {name}\"\n{}", text.replace("\n.SH ", "\n.SS "))?;
    }
    page.extend(ENDING.as_bytes());
    Ok(io::stdout().write_all(&page)?)
}
