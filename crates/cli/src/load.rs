//! From MODEL on the command line to a session, with progress.

use std::path::{Path, PathBuf};

use anyhow::Result;
use spillway_engine::{ErrorKind, Model, Options, Plan, Prompt, Session, VisionOptions};
use spillway_hub::Preview;
use spillway_server::with_flags;

use crate::arguments::Load;
use crate::downloads;
use crate::output::{Bar, Wait, note, one_line, warn};

pub fn open(arguments: &Load) -> Result<Model> {
    open_for(arguments, arguments.options())
}

pub fn open_for(arguments: &Load, options: Options) -> Result<Model> {
    open_path(&resolve(arguments, options)?, &arguments.vision.options())
}

/// The model's path. One that is named and not yet here is downloaded first, unless it could not run
/// within the budget of `options`.
pub fn resolve(arguments: &Load, mut options: Options) -> Result<PathBuf> {
    let vision = arguments.vision.options();
    // They would be compared with files that have no weights.
    options.copies.clear();
    let fits = |preview: &Preview| {
        match Model::open_with(&preview.path, &vision).and_then(|model| model.plan(&options)) {
            Err(error) if error.kind() == ErrorKind::Budget => {
                note(
                    "The model is not downloaded. `spillway pull` fetches it whatever the budget.",
                );
                Err(error.into())
            }
            // Any other fault is reported later, with the paths of the real files.
            _ => Ok(()),
        }
    };
    downloads::resolve(&arguments.model, fits)
}

/// Opens a model that will not be loaded, and so needs no budget.
pub fn open_unloaded(model: &Path) -> Result<Model> {
    open_path(&downloads::resolve(model, |_| Ok(()))?, &VisionOptions::default())
}

pub fn open_path(path: &Path, vision: &VisionOptions) -> Result<Model> {
    let model = Model::open_with(path, vision)?;
    model.unused_draft_head().into_iter().for_each(|error| warn(&format!("{}.", error.cause())));
    Ok(model)
}

/// Loads a model, unless a first prompt of `tokens` would not fit.
pub fn start(model: &Model, options: Options, tokens: usize) -> Result<Session> {
    load(plan_for(model, options, tokens)?)
}

/// A plan that the prompt and its images fit.
pub fn plan_for_prompt(model: &Model, options: Options, prompt: &Prompt) -> Result<Plan> {
    let plan = plan_for(model, options, prompt.tokens().len())?;
    plan.check_images(prompt)?;
    Ok(plan)
}

/// Plans, and shows what it waits for if a GPU has to be checked.
pub fn plan(model: &Model, options: &Options) -> Result<Plan> {
    let wait = Wait::new();
    Ok(model.plan_announcing(options, |hardware| wait.show(&format!("Checking {hardware}")))?)
}

fn plan_for(model: &Model, mut options: Options, tokens: usize) -> Result<Plan> {
    let mut plan = plan(model, &options)?;
    // An automatic context is a guess, and now more is known: leave the answer some room too.
    const ANSWER_TOKENS: usize = 2048;
    let wanted = (tokens + ANSWER_TOKENS).min(model.maximum_context());
    if options.context.is_none() && plan.context() < wanted {
        options.context = Some(wanted);
        plan = model.plan(&options).unwrap_or(plan);
    }
    plan.check_prompt(tokens)?;
    Ok(plan)
}

pub fn load(plan: Plan) -> Result<Session> {
    let mut bar = Bar::of_bytes("Loading");
    let mut session = plan.load(|done_bytes, total_bytes| bar.set(done_bytes, total_bytes))?;
    bar.clear();
    if let Some(choice) = session.choice().filter(|choice| choice.is_news()) {
        note(one_line(&choice.to_string()));
    }
    session.on_checkpoint_error(|error| warn(&with_flags(error)));
    if !session.reads_directly() {
        note(
            "This file system refuses direct reads, so experts are read more slowly through the page cache.",
        );
    }
    Ok(session)
}
