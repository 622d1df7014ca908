//! `spillway bench`: random tokens, so that routing cannot collapse into a loop.

use std::ops::ControlFlow;

use anyhow::Result;
use serde_json::json;
use spillway_engine::{Event, Phases, Prompt, TokenId};

use crate::arguments::Bench;
use crate::interrupt::{Interrupt, Interrupted};
use crate::load;
use crate::output::{self, Bar};

pub fn bench(arguments: &Bench) -> Result<()> {
    let model = load::open(&arguments.load)?;
    let mut options = arguments.load.options();
    (options.cpu_share, options.bus_bytes_per_second) = (arguments.cpu_share, arguments.bus);
    let mut session =
        load::start(&model, options, arguments.prompt_tokens + arguments.decode_tokens)?;
    let mut random = fastrand::Rng::with_seed(arguments.seed);
    let mut draw =
        |count| (0..count).map(|_| random.u32(..model.vocabulary_size() as TokenId)).collect();
    let (prompt, continuation) =
        (Prompt::from_tokens(draw(arguments.prompt_tokens)), draw(arguments.decode_tokens));
    if arguments.warm_up {
        let other = Prompt::from_tokens(draw(arguments.prompt_tokens));
        let go_on = |_: Event| ControlFlow::Continue(());
        let stats = session.benchmark(&other, &draw(arguments.decode_tokens), go_on)?;
        output::note(format_args!("Warm-up: {}", output::summary(&json!(stats))));
    }
    if arguments.idle_start {
        session.fill_caches();
    }
    if let Some(path) = &arguments.trace {
        session.start_trace(path)?;
    }
    if arguments.profile {
        session.start_profile();
    }

    let (mut prefill, mut decode) = (Bar::of_tokens("Prefill"), Bar::of_tokens("Decode"));
    let (interrupt, mut decoded) = (Interrupt::listen(), 0);
    let stats = session.benchmark(&prompt, &continuation, |event| {
        if let Event::Prefill { done_tokens, total_tokens, .. } = event {
            prefill.set(done_tokens as u64, total_tokens as u64);
        } else {
            prefill.clear();
            decode.set(decoded, continuation.len() as u64);
            decoded += 1;
        }
        interrupt.flow()
    })?;
    drop((prefill, decode));
    session.finish_trace()?;
    if interrupt.flow().is_break() {
        return Err(Interrupted.into());
    }
    let profile = session.finish_profile();
    if arguments.json {
        return output::json(&json!({ "stats": stats, "profile": profile }));
    }
    if let Some(profile) = profile {
        show("Prefill", &profile.prefill)?;
        show("Decode", &profile.decode)?;
    }
    output::line(format_args!("{}: {}", stats.backend, output::summary(&json!(stats))))
}

fn show(title: &str, phases: &Phases) -> Result<()> {
    if phases.tokens == 0 {
        return Ok(());
    }
    let total_seconds: f64 = phases.named().map(|(_, phase)| phase.seconds).sum();
    output::line(format_args!("{title:12} ms a token  share    GB/s  billion multiply-adds/s"))?;
    for (name, phase) in phases.named().filter(|(_, phase)| phase.seconds > 0.0) {
        let rate = |count: u64| match count {
            0 => String::new(),
            _ => format!("{:.1}", count as f64 / phase.seconds / 1e9),
        };
        let row = format!(
            "  {name:10} {:10.2} {:5.0}% {:>7} {:>8}",
            1000.0 * phase.seconds / phases.tokens as f64,
            100.0 * phase.seconds / total_seconds,
            rate(phase.bytes),
            rate(phase.multiply_adds),
        );
        output::line(row.trim_end())?;
    }
    Ok(())
}
