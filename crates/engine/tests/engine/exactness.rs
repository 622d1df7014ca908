use std::fs;
use std::ops::ControlFlow;

use serde_json::Value;
use spillway_engine::{
    Backend, ChatOptions, ErrorKind, Event, FinishReason, Message, Model, Prompt, Role, TokenId,
};

pub use crate::context_drafts::drafts_from_the_context_change_no_answer;
use crate::conversation::fingerprint;
pub use crate::drafts::drafts_change_no_answer;
use crate::fixtures::*;
pub use crate::idle::filled_caches_spare_the_disk_and_change_no_answer;
pub use crate::images::images_give_the_logits_of_transformers;
pub use crate::long_messages::checkpoints_and_pauses_inside_a_chunk_change_no_answer;
use crate::long_messages::interrupt;
pub use crate::reuse::any_history_of_requests_gives_the_tokens_of_fresh_reads;
pub use crate::service::a_batch_gives_each_request_the_answer_that_it_gets_alone;

pub fn mean_kl(expected: &[f32], found: &[f32], width: usize) -> f64 {
    let log_softmax = |row: &[f32]| {
        let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        row.iter().map(|&logit| f64::from(logit) - total).collect::<Vec<_>>()
    };
    let rows = expected.chunks(width).map(log_softmax).zip(found.chunks(width).map(log_softmax));
    let sum: f64 =
        rows.map(|(p, q)| p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()).sum();
    sum / (expected.len() / width) as f64
}

pub fn every_family_matches_its_oracle(backend: Backend) {
    assert_eq!(match_oracles(backend, true), 2 + OTHERS.len());
}

pub fn every_other_form_matches_its_oracle(backend: Backend) {
    assert!(match_oracles(backend, false) >= 28);
}

/// Checks the form of each family that the other tests use, or all the rest. Gives their number.
fn match_oracles(backend: Backend, are_usual: bool) -> usize {
    let read = |name: &Value| fs::read(path(name.as_str().unwrap())).unwrap();
    let mut cases: Vec<Value> = serde_json::from_slice(&read(&"index.json".into())).unwrap();
    let usual = || [HYBRID, PLAIN].into_iter().chain(OTHERS);
    cases.retain(|case| usual().any(|path| case["path"] == path) == are_usual);
    for case in &cases {
        let model = open(case["path"].as_str().unwrap());
        let tokens: Vec<TokenId> = serde_json::from_slice(&read(&case["tokens"])).unwrap();
        let found = all_logits(&mut load(&model, &options(backend)), &tokens);
        let kl = |key: &str| {
            let expected: Vec<_> =
                read(&case[key]).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
            assert_eq!(expected.len(), found.len());
            mean_kl(&expected, &found, model.vocabulary_size())
        };
        // llama.cpp's 8-bit activations cost it up to 0.0011 here, and the faintest mistake 0.037.
        let keeps_floats = model.plan(&options(backend)).unwrap().device().contains("llvmpipe");
        let rounds = case["quantized"] == true && !keeps_floats;
        let limit = if rounds { 2e-3 } else { 1e-6 };
        let (exact, oracle) = (kl("exact_logits"), kl("logits"));
        let oracle_limit = limit + 1.5 * case["oracle_kl"].as_f64().unwrap_or(0.0);
        assert!(exact < limit && oracle < oracle_limit, "{}: {exact}, {oracle}", case["name"]);
    }
    cases.len()
}

pub fn logits_do_not_depend_on_the_budget_or_the_threads(backend: Backend) {
    // Emulated GPUs are slow. These are still more than a span, a window or the shortest chunk.
    let tokens = random_tokens(if backend == Backend::Cpu { 400 } else { 136 });
    for model in families_on(backend) {
        let mut roomy = options(backend);
        (roomy.threads, roomy.context) = (Some(5), Some(tokens.len()));
        let tight = tighten(&model, roomy.clone());
        let expected = bits(&all_logits(&mut load(&model, &roomy), &tokens));
        // What the host has to spare beside a small card may become a second cache.
        let mut tiered = tight.clone();
        tiered.memory = None;
        let is_tiered = model.plan(&tiered).unwrap().host_expert_slots() > 0;
        assert_eq!(is_tiered, tight.gpu_memory.is_some());
        for options in [&tight].into_iter().chain(is_tiered.then_some(&tiered)) {
            let mut session = load(&model, options);
            for _cold_then_warm in 0..2 {
                assert!(bits(&all_logits(&mut session, &tokens)) == expected);
            }
        }
    }
    let model = open(PLAIN);
    let chunk = |options| model.plan(&options).unwrap().prefill_chunk_tokens();
    assert!(chunk(tight_options(&model, backend)) < chunk(options(backend)));
}

pub fn decoding_gives_the_logits_of_a_fresh_read(backend: Backend) {
    let tokens = random_tokens(if backend == Backend::Cpu { 140 } else { 132 });
    for model in families_on(backend) {
        let mut session = load(&model, &tight_options(&model, backend));
        let expected = all_logits(&mut session, &tokens);
        let rows: Vec<_> = expected.chunks(model.vocabulary_size()).collect();
        let first = if backend == Backend::Cpu { 120 } else { 126 };
        for length in (first..=tokens.len()).chain([tokens.len(), 3]) {
            let logits =
                session.next_logits(&Prompt::from_tokens(tokens[..length].into())).unwrap();
            assert!(bits(logits) == bits(rows[length - 1]), "at {length}");
        }
    }
}

/// The pause comes in the second of three rounds, and the tokens cross the window.
pub fn a_loop_gives_the_same_logits_after_a_pause_and_at_the_smallest_budget(backend: Backend) {
    let (model, tokens) = (open("inkling2/hf"), random_tokens(24));
    let expected = all_logits(&mut load(&model, &options(backend)), &tokens);
    let prompt = |length: usize| Prompt::from_tokens(tokens[..length].into());
    for options in [options(backend), tight_options(&model, backend)] {
        let mut session = load(&model, &options);
        interrupt(&mut session, &prompt(21), 50);
        for (row, length) in expected.chunks(model.vocabulary_size()).zip(1..).skip(20) {
            let logits = session.next_logits(&prompt(length)).unwrap();
            assert!(bits(logits) == bits(row), "at {length}");
        }
    }
}

pub fn a_conversation_reuses_its_history_and_answers_as_a_fresh_read_would(backend: Backend) {
    for model in families_on(backend) {
        let (mut session, mut sampling) = (load(&model, &options(backend)), model.sampling());
        (sampling.seed, sampling.max_tokens, sampling.logprobs) = (Some(4), Some(6), Some(0));
        let (mut turns, mut held, mut oracle) = (Vec::new(), 0, load(&model, &options(backend)));
        for question in ["What is a spillway for?", "And a weir?", "Thanks."] {
            turns.push(Message::new(Role::User, question));
            let prompt = model.chat_prompt(&turns, &ChatOptions::default()).unwrap();
            let answer = session.generate(&prompt, &sampling, go_on).unwrap();
            // Scoring empties a session.
            oracle.score(&[0], |_, _| {}).unwrap();
            let fresh = oracle.generate(&prompt, &sampling, go_on).unwrap();
            assert_eq!((fingerprint(&answer), 0), (fingerprint(&fresh), fresh.stats.cached_tokens));
            // All of the last prompt but the opening of the assistant's turn.
            assert!(answer.stats.cached_tokens + 12 >= held, "{:?} after {held}", answer.stats);
            held = prompt.tokens().len();
            turns.push(Message::new(Role::Assistant, "Not what was generated."));
        }
    }
}

pub fn a_stopped_prefill_leaves_no_trace(backend: Backend) {
    let tokens = random_tokens(90);
    let [start, whole] = [30, 90].map(|length| Prompt::from_tokens(tokens[..length].into()));
    for model in [HYBRID, PLAIN].map(open) {
        let expected = bits(load(&model, &options(backend)).next_logits(&whole).unwrap());
        let mut session = load(&model, &options(backend));
        session.next_logits(&start).unwrap();
        let stop = |event: Event| {
            assert!(matches!(event, Event::Prefill { total_tokens: 60, .. }));
            ControlFlow::Break(())
        };
        let answer = session.generate(&whole, &model.sampling(), stop).unwrap();
        assert!(answer.finish_reason == FinishReason::Cancelled && answer.tokens.is_empty());
        assert!(bits(session.next_logits(&whole).unwrap()) == expected);
    }
}

pub fn a_read_that_fails_is_an_error_until_the_model_is_opened_again(backend: Backend) {
    let (file, whole) = (tempfile::NamedTempFile::new().unwrap(), fs::read(path(HYBRID)).unwrap());
    fs::write(&file, &whole).unwrap();
    let (model, prompt) = (Model::open(&file).unwrap(), Prompt::from_tokens(random_tokens(40)));
    let expected = bits(load(&model, &options(backend)).next_logits(&prompt).unwrap());

    let mut session = load(&model, &tight_options(&model, backend));
    file.as_file().set_len(whole.len() as u64 / 4).unwrap();
    let error = session.next_logits(&prompt).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("cut short"), "{error}");
    fs::write(&file, &whole).unwrap();
    assert!(session.next_logits(&prompt).unwrap_err().to_string().contains("restart"));
    drop(session);
    let mut session = load(&Model::open(&file).unwrap(), &options(backend));
    assert!(bits(session.next_logits(&prompt).unwrap()) == expected);
}
