//! `spillway plan`: where every byte would go.

use anyhow::Result;
use serde_json::json;
use spillway_engine::Bytes;

use crate::output::{self, line};
use crate::{arguments, load};

pub fn plan(arguments: &arguments::Plan) -> Result<()> {
    let model = load::open(&arguments.load.model)?;
    let plan = model.plan(&arguments.load.options())?;
    let (estimate, items) = (plan.estimate()?, plan.items());
    if arguments.json {
        return output::json(&json!({
            "family": model.family(),
            "backend": plan.backend(),
            "device": plan.device(),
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
        }));
    }
    line(format_args!("{} on {} ({})", model.family(), plan.backend(), plan.device()))?;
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
         Expect roughly {:.1} tokens a second, from memory at {}/s and the disk at {}/s.",
        Bytes(plan.expert_cache_bytes()),
        plan.expert_slots(),
        plan.experts(),
        plan.prefill_chunk_tokens(),
        Bytes(plan.minimum_memory_bytes()).rounded_up(),
        estimate.decode_tokens_per_second,
        Bytes(estimate.memory_bytes_per_second as u64),
        Bytes(estimate.disk_bytes_per_second as u64),
    ))
}
