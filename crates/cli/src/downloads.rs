//! `spillway pull`, `list` and `remove`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde_json::json;
use spillway_engine::{Bytes, ErrorKind, Model, clear_state};
use spillway_hub::{Hub, Installed, Preview, Progress, Removed, SHORT_NAMES, Source};

use crate::arguments::StateFolder;
use crate::clear::Sizes;
use crate::output::{self, Bar, line, note, one_line, warn};

/// A shorter wait is not worth a line.
const NOTED_PAUSE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Pull {
    #[arg(help = format!("owner/name[@revision][:quant] or its address on Hugging Face, or one of {}", short_names()))]
    model: String,
    /// Read the files that are already here too, and fetch again any that is damaged
    #[arg(long)]
    verify: bool,
}

#[derive(Args)]
pub struct List {
    /// Also show other tools' models that Spillway cannot run
    #[arg(long)]
    all: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateFolder,
}

#[derive(Args)]
pub struct Remove {
    /// As `list` shows them
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    state: StateFolder,
}

fn short_names() -> String {
    SHORT_NAMES.iter().map(|(short, _)| *short).collect::<Vec<_>>().join(", ")
}

/// Shows the download of `model`, and nothing until it is known that there is one.
pub fn show(model: &str) -> impl FnMut(Progress) + use<> {
    let (mut fetching, mut checking) = (Bar::of_transfer(), Bar::of_bytes("Checking"));
    let mut previewing = Some(format!("Reading the headers of {model}."));
    let mut opening = Some(format!("Downloading {model}."));
    move |progress| {
        if !matches!(progress, Progress::Downloading { .. }) {
            fetching.clear();
        }
        if !matches!(progress, Progress::Verifying { .. }) {
            checking.clear();
        }
        match progress {
            Progress::Previewing => previewing.take().into_iter().for_each(note),
            Progress::PassingOver { note } => warn(&format!("{note}.")),
            Progress::Waiting => note("Waiting for another download of this model to end."),
            Progress::Verifying { done_bytes, total_bytes, .. } => {
                checking.set(done_bytes, total_bytes);
            }
            Progress::Damaged { file } => {
                warn(&format!("{file} is damaged, and is fetched again."))
            }
            Progress::Downloading { done_bytes, total_bytes, .. } => {
                opening.take().into_iter().for_each(note);
                fetching.set(done_bytes, total_bytes);
            }
            Progress::Pausing { time, cause } if time >= NOTED_PAUSE => {
                warn(&format!("{cause}. Trying again in {} s.", time.as_secs()));
            }
            Progress::Pausing { .. } => {}
        }
    }
}

/// The path of `model`, which is downloaded first if it is named and not yet here, and if
/// `approve` accepts its headers.
pub fn resolve(model: &Path, approve: impl FnOnce(&Preview) -> Result<()>) -> Result<PathBuf> {
    let (hub, name) = (Hub::from_environment(), model.to_string_lossy());
    hub.resolve_if(model, show(&name), approve).inspect_err(|_| note_remains(&hub, &name))
}

fn note_remains(hub: &Hub, model: &str) {
    match hub.remains(model) {
        Some(Installed { name, is_whole: true, .. }) => {
            note(format_args!("{name} stays as it was."))
        }
        Some(Installed { name, size_bytes, .. }) => note(format_args!(
            "{name} is unfinished, and {} of it is kept. `spillway pull` resumes it, and `spillway remove` deletes it.",
            Bytes(size_bytes)
        )),
        None => {}
    }
}

pub fn pull(Pull { model, verify }: &Pull) -> Result<()> {
    let hub = Hub::from_environment();
    let model = hub.pull(model, *verify, show(model)).inspect_err(|_| note_remains(&hub, model))?;
    let state = if *verify { "has the hub's checksums" } else { "is up to date" };
    note(format_args!(
        "{} ({}) {state}, in {}'s folder.",
        model.name,
        Bytes(model.size_bytes),
        model.source
    ));
    // Some faults are in the weights, which the headers cannot show.
    if let Err(error) = Model::family_at(&model.path) {
        warn(&format!("Spillway cannot run it: {error}"));
    }
    line(model.shown_path().display())
}

pub fn list(arguments: &List) -> Result<()> {
    let family = |model: &Installed| match model.is_whole {
        true => Model::family_at(&model.path).map_err(|error| error.to_string()),
        false => Err(format!("it is unfinished. Run `spillway pull {}`.", model.name)),
    };
    let mut models: Vec<_> =
        Hub::from_environment().list().into_iter().map(|model| (family(&model), model)).collect();
    models.retain(|(family, model)| {
        arguments.all || family.is_ok() || model.source == Source::Spillway
    });
    let sizes = Sizes::measure(&arguments.state)?;
    if arguments.json {
        let entry = |(family, model): &(Result<&str, String>, Installed)| {
            json!({
                "name": model.name, "path": model.shown_path().to_string_lossy(),
                "source": model.source.to_string(), "size_bytes": model.size_bytes,
                "family": family.as_ref().ok(), "problem": family.as_ref().err(),
            })
        };
        let mut list = json!({ "models": models.iter().map(entry).collect::<Vec<_>>() });
        sizes.add_to(&mut list);
        return output::json(&list);
    }
    if models.is_empty() {
        note(format_args!(
            "There are no models yet. Try `spillway pull` with one of {}.",
            short_names()
        ));
    }
    let width = models.iter().map(|(_, model)| model.name.len()).max().unwrap_or(0);
    for (family, Installed { name, size_bytes, source, is_whole, .. }) in &models {
        let problem = if *is_whole { "cannot run" } else { "unfinished" };
        let (name, family) = (one_line(name), family.as_deref().unwrap_or(problem));
        line(format_args!("{name:width$}  {:>7}  {source:12}  {family}", Bytes(*size_bytes)))?;
    }
    sizes.lines().for_each(note);
    Ok(())
}

pub fn remove(arguments: &Remove) -> Result<()> {
    let hub = Hub::from_environment();
    for model in &arguments.models {
        // They are found by the model's files, so they go first. A model that cannot be opened has none.
        let path = hub.removable(model)?.path;
        let state = match arguments.state.path().map(|folder| clear_state(&folder, Some(&path))) {
            Some(Ok(bytes @ 1..)) => format!(", and {} of its checkpoints", Bytes(bytes)),
            Some(Err(error)) if error.kind() == ErrorKind::Io => {
                warn(&error.to_string());
                String::new()
            }
            _ => String::new(),
        };
        let Removed { name, freed_bytes, left } = hub.remove(model)?;
        note(format_args!("Removed {name} ({}){state}.", Bytes(freed_bytes)));
        for path in left {
            note(format_args!("{path:?} is left, since it is not that model's alone."));
        }
    }
    Ok(())
}
