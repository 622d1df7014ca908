//! Prefix reuse with nothing on the disk, and then at random with everything.

use std::fs;
use std::ops::ControlFlow;

use spillway_engine::{Backend, Event, FinishReason, Size, StateOptions};

use crate::conversation::*;
use crate::fixtures::*;

#[test]
fn an_edited_regenerated_or_new_conversation_resumes_from_the_nearest_checkpoint() {
    for model in [HYBRID, PLAIN].map(open) {
        let mut session = load(&model, &long_options(Backend::Cpu));
        let start = Conversation::new(1, 200);
        let (mut main, mut lengths) = (start.clone(), Vec::new());
        for turn in 0..3 {
            lengths.push(main.ask(turn, 40).checked(&mut session).1);
        }
        assert!(main.checked(&mut session).0 + OPENING_TOKENS >= lengths[2], "regenerated");
        let edited = start.clone().ask(0, 40).ask(1, 40).ask(9, 40).checked(&mut session);
        assert!(edited.0 + OPENING_TOKENS >= lengths[1], "edited: {edited:?}");
        assert!(start.clone().ask(8, 40).checked(&mut session).0 >= 200, "the same system prompt");
        assert!(
            main.ask(3, 40).checked(&mut session).0 + OPENING_TOKENS >= lengths[2],
            "continued"
        );
    }
}

#[test]
fn side_requests_do_not_evict_the_main_thread() {
    for model in [HYBRID, PLAIN].map(open) {
        let mut session = load(&model, &long_options(Backend::Cpu));
        let mut main = Conversation::new(1, 700);
        let (_, length) = main.ask(0, 40).checked(&mut session);
        for side in 2..10 {
            Conversation::new(side, 20).ask(side, 20).answer(&mut session);
        }
        assert!(main.ask(1, 40).checked(&mut session).0 + OPENING_TOKENS >= length);
    }
}

#[test]
fn a_stopped_prefill_keeps_its_finished_chunks() {
    for model in [HYBRID, PLAIN].map(open) {
        let mut options = long_options(Backend::Cpu);
        options.memory = Some(Size::Bytes(model.plan(&options).unwrap().minimum_memory_bytes()));
        let (mut session, mut main) = (load(&model, &options), Conversation::new(1, 10));
        let stop_late = |event: Event| match event {
            Event::Prefill { done_tokens, total_tokens, .. }
                if done_tokens + 100 > total_tokens =>
            {
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        };
        let prompt = main.ask(0, 1950).prompt(&model);
        let stopped = session.generate(&prompt, &sampling(&model, 1), stop_late).unwrap();
        assert_eq!(stopped.finish_reason, FinishReason::Cancelled);
        let (cached, _) = main.checked(&mut session);
        assert!(cached > 900, "{cached}");
    }
}

/// Continues, edits, repeats and cancels conversations, restarts, and damages the saved files.
pub fn any_history_of_requests_gives_the_tokens_of_fresh_reads(backend: Backend) {
    let (seeds, steps) = if backend == Backend::Cpu { (4, 30) } else { (1, 8) };
    let first = [HYBRID, PLAIN].iter().flat_map(|name| (0..seeds).map(move |seed| (name, seed)));
    for (name, seed) in first.chain(OTHERS.iter().zip([3, 1, 2, 0].into_iter().cycle())) {
        let model = &open(name);
        let (mut random, folder) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let mut options = options(backend);
        let mut oracle = load(model, &options);
        options.state = (seed < 2).then(|| StateOptions::new(folder.path()));
        if seed % 2 == 1 {
            let spare_bytes = random.u64(..6_000_000);
            options.memory = Some(Size::Bytes(
                model.plan(&options).unwrap().minimum_memory_bytes() + spare_bytes,
            ));
        }
        let (mut session, mut reused) = (load(model, &options), 0);
        let mut known: Vec<_> = (0..2).map(|system| Conversation::new(system, 40)).collect();
        for step in 0..steps {
            let mut next = known[random.usize(known.len().saturating_sub(5)..known.len())].clone();
            if next.0.len() > 6 || next.0.len() > 2 && random.u8(..4) == 0 {
                next.0.truncate(2);
            }
            if next.0.len() == 1 || random.u8(..4) > 0 {
                next.ask(step, random.usize(1..40));
            }
            match random.u8(..8) {
                0 => session = load(model, &options),
                1 => {
                    let files =
                        fs::read_dir(folder.path().join("checkpoints-v1")).into_iter().flatten();
                    for path in
                        files.map(|file| file.unwrap().path()).filter(|_| random.u8(..4) == 0)
                    {
                        let mut bytes = fs::read(&path).unwrap();
                        let middle = bytes.len() / 2;
                        bytes[middle..].reverse();
                        fs::write(path, bytes).unwrap();
                    }
                }
                2 | 3 => {
                    let mut events = random.usize(..8);
                    let stop = |_: Event| {
                        events.checked_sub(1).map_or(ControlFlow::Break(()), |left| {
                            events = left;
                            ControlFlow::Continue(())
                        })
                    };
                    session.generate(&next.prompt(model), &sampling(model, 8), stop).unwrap();
                }
                _ => {}
            }
            // Scoring empties a session.
            oracle.score(&[0], |_, _| {}).unwrap();
            let (answer, fresh) = (next.answer(&mut session), next.answer(&mut oracle));
            assert_eq!(
                (fingerprint(&answer), 0),
                (fingerprint(&fresh), fresh.stats.cached_tokens),
                "{seed}, {step}"
            );
            reused += usize::from(answer.stats.cached_tokens > 40);
            known.push(next);
        }
        assert!(reused as u64 > steps / 4, "seed {seed} reused {reused} prefixes");
    }
}
