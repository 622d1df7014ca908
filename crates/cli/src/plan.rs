//! `spillway plan`: where every byte would go.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use spillway_engine::Bytes;
use spillway_engine::doctor::{Timings, folder_disk};
use spillway_hub::Hub;
use spillway_store::pages;

use crate::output::{self, line, one_line, warn};
use crate::{arguments, doctor, downloads, load, quantizations};

pub fn plan(arguments: &arguments::Plan) -> Result<()> {
    let (hub, name) = (Hub::from_environment(), arguments.load.model.to_string_lossy());
    if let Some(path) = hub.find(&arguments.load.model)? {
        return show(arguments, &path, None);
    }
    let mut progress = downloads::show(&name);
    let repository = hub.repository(&name, &mut progress)?;
    let preview = repository.preview(&mut progress)?;
    let folder = doctor::download_folder()?;
    let bytes = preview.download_bytes;
    if let Some(space) = pages::space(&folder).filter(|space| space.free_bytes < bytes) {
        warn(&format!(
            "{folder:?} has only {} free, which is too little.",
            Bytes(space.free_bytes)
        ));
    }
    let mut timings = Timings::new(folder_disk(&folder)?);
    // They come first, since another may fit in a budget that is too small for the default.
    let compare = || quantizations::compare(repository.previews(progress), arguments, &mut timings);
    let quantizations = repository.has_choice().then(compare).transpose()?;
    show(arguments, &preview.path, Some(Download { bytes, folder, timings, quantizations }))
}

/// What is known of a model that is not here yet.
struct Download {
    bytes: u64,
    folder: PathBuf,
    timings: Timings,
    quantizations: Option<Vec<Value>>,
}

fn show(arguments: &arguments::Plan, path: &Path, mut download: Option<Download>) -> Result<()> {
    let model = load::open_path(path, &arguments.load.vision.options())?;
    let plan = load::plan(&model, &arguments.load.options())?;
    let download_bytes = download.as_ref().map(|download| download.bytes);
    let (estimate, disk) = match &mut download {
        None => (plan.estimate()?, path),
        Some(download) => (plan.estimate_from(&mut download.timings)?, &*download.folder),
    };
    // With every expert cached, the disk does not matter.
    if plan.expert_slots().max(plan.host_expert_slots()) < plan.experts() {
        doctor::warn_of_disk(disk, estimate.disk_bytes_per_second);
    }
    if plan.unpinned_bytes() > 0 {
        warn(&format!(
            "Windows will not pin {} of the second expert cache. That part reaches the card more slowly, but still sooner than from the disk.",
            Bytes(plan.unpinned_bytes())
        ));
    }
    let items = plan.items();
    if arguments.json {
        return output::json(&json!({
            "family": model.family(),
            "backend": plan.backend(),
            "device": plan.device(),
            "choice": plan.choice().map(ToString::to_string),
            "memory_bytes": plan.memory_bytes(),
            "minimum_memory_bytes": plan.minimum_memory_bytes(),
            "gpu_memory_bytes": plan.gpu_memory_bytes(),
            "context": plan.context(),
            "expert_cache_bytes": plan.expert_cache_bytes(),
            "expert_slots": plan.expert_slots(),
            "experts": plan.experts(),
            "prefill_chunk_tokens": plan.prefill_chunk_tokens(),
            "items": items,
            "estimated_decode_tokens_per_second": estimate.decode_tokens_per_second,
            "estimated_first_token_seconds": estimate.first_token_seconds,
            "download_bytes": download_bytes,
            "quantizations": download.and_then(|download| download.quantizations),
            "has_draft_head": model.has_drafts(),
        }));
    }
    line(format_args!("{} on {} ({})", model.family(), plan.backend(), plan.device()))?;
    if let Some(choice) = plan.choice() {
        line(one_line(&choice.to_string()))?;
    }
    if let Some(bytes) = download_bytes {
        line(format_args!(
            "It is not here yet: `spillway pull {}` downloads {}.",
            arguments.load.model.display(),
            Bytes(bytes)
        ))?;
    }
    if !model.has_drafts() {
        line("Its files have no draft head, so its drafts come only from the context.")?;
    }
    let budgets = [
        ("--memory", Some(plan.memory_bytes()), false),
        ("--gpu-memory", plan.gpu_memory_bytes(), true),
    ];
    for (flag, budget, on_gpu) in budgets {
        let Some(budget) = budget else { continue };
        line(format_args!(
            "\n{flag} {}, with all {} tokens of context in use:",
            Bytes(budget),
            plan.context()
        ))?;
        let mut unused = budget;
        for item in items.iter().filter(|item| item.on_gpu == on_gpu) {
            line(format_args!("  {:<36}{:>8}", item.name, Bytes(item.bytes)))?;
            unused = unused.saturating_sub(item.bytes);
        }
        line(format_args!("  {:<36}{:>8}", "unused", Bytes(unused)))?;
    }
    line(format_args!(
        "\nUntil the context fills, the cache has {} for {} of the {} experts.\n\
         A prompt is read in chunks of up to {} tokens.\n\
         The smallest --memory for this context is {}.\n\
         Expect roughly {:.1} tokens a second, and {:.0} s to the first after a prompt of 1,000.\n\
         That is from weights at {}/s, {:.0} billion multiply-adds a second and the disk at {}/s.",
        Bytes(plan.expert_cache_bytes()),
        plan.expert_slots(),
        plan.experts(),
        plan.prefill_chunk_tokens(),
        Bytes(plan.minimum_memory_bytes()).rounded_up(),
        estimate.decode_tokens_per_second,
        estimate.first_token_seconds,
        Bytes(estimate.memory_bytes_per_second as u64),
        estimate.multiply_adds_per_second / 1e9,
        Bytes(estimate.disk_bytes_per_second as u64),
    ))
}
