//! Checkpoints inside a long message, and chunks that are stopped half way.

use std::fs;
use std::ops::ControlFlow;

use spillway_engine::{
    Backend, Event, FinishReason, Message, Model, Prompt, Role, Session, Size, StateOptions,
};

use crate::archive::{files, start};
use crate::conversation::*;
use crate::fixtures::*;

fn about(document: &str, question: u64) -> Conversation {
    Conversation(vec![Message::new(Role::User, format!("{document} {}", words(question, 60)))])
}

/// Stops a prompt after the layer that takes it to so many `percent`.
pub fn interrupt(session: &mut Session, prompt: &Prompt, percent: usize) {
    let stop = |event: Event| match event {
        Event::Prefill { done_tokens, total_tokens, .. }
            if 100 * done_tokens < percent * total_tokens =>
        {
            ControlFlow::Continue(())
        }
        _ => ControlFlow::Break(()),
    };
    let answer = session.generate(prompt, &sampling(&session.model().clone(), 1), stop).unwrap();
    assert!(answer.finish_reason == FinishReason::Cancelled && answer.tokens.is_empty());
}

#[test]
fn another_question_about_a_document_reads_under_600_tokens_in_every_family() {
    for model in every_family() {
        let (folder, document) = (tempfile::tempdir().unwrap(), words(1, 900));
        let state = StateOptions::new(folder.path());
        let mut in_memory = load(&model, &long_options(Backend::Cpu));
        about(&document, 1).answer(&mut in_memory);
        about(&document, 1).answer(&mut start(&model, &state).0);
        let (cached, all) = about(&document, 2).checked(&mut start(&model, &state).0);
        assert!(all > 900 && all - cached <= 600, "{}: {cached} of {all}", model.family());
        let (cached, all) = about(&document, 2).checked(&mut in_memory);
        assert!(all - cached <= 600, "{}: {cached} of {all} in memory", model.family());
    }
}

#[test]
fn the_smallest_budget_has_that_checkpoint_too() {
    let (model, folder, document) = (open(HYBRID), tempfile::tempdir().unwrap(), words(1, 1500));
    let mut options = long_options(Backend::Cpu);
    options.state = Some(StateOptions::new(folder.path()));
    options.memory = Some(Size::Bytes(model.plan(&options).unwrap().minimum_memory_bytes()));
    about(&document, 1).answer(&mut load(&model, &options));
    let (cached, all) = about(&document, 2).checked(&mut load(&model, &options));
    assert!(all - cached <= 600, "{cached} of {all}");
}

#[test]
fn checkpoints_take_no_pass_of_their_own_and_one_is_near_the_middle() {
    let (model, folder) = (open(HYBRID), tempfile::tempdir().unwrap());
    let (state, mut tokens) = (StateOptions::new(folder.path()), random_tokens(2040));
    let read = |tokens: &[u32]| {
        let (prompt, mut layers) = (Prompt::from_tokens(tokens.into()), 0);
        let count = |event: Event| {
            layers += usize::from(matches!(event, Event::Prefill { .. }));
            ControlFlow::Continue(())
        };
        let answer = start(&model, &state).0.generate(&prompt, &sampling(&model, 1), count);
        (answer.unwrap().stats.cached_tokens, layers)
    };
    let one_pass = read(&[7]).1;
    assert_eq!(read(&tokens), (0, one_pass));
    tokens[1020] ^= 1;
    assert!(read(&tokens).0 > 700);
}

#[test]
fn an_interrupted_chunk_goes_on_after_a_restart_unless_its_file_is_damaged() {
    for model in every_family() {
        let folder = tempfile::tempdir().unwrap();
        let (state, mut main) = (StateOptions::new(folder.path()), Conversation::new(1, 100));
        main.ask(0, 20).answer(&mut start(&model, &state).0);
        let held = main.answer(&mut start(&model, &state).0).stats.cached_tokens;
        interrupt(&mut start(&model, &state).0, &main.ask(1, 300).prompt(&model), 30);
        let (cached, all) = main.checked(&mut start(&model, &state).0);
        assert!((held + 30..all - 100).contains(&cached), "{}: {cached}", model.family());
        assert!(files(folder.path(), "chunk").is_empty());
        // The checkpoint that was half taken is whole now.
        assert!(main.checked(&mut start(&model, &state).0).0 + OPENING_TOKENS >= all);

        interrupt(&mut start(&model, &state).0, &main.ask(2, 200).prompt(&model), 30);
        let [path] = &files(folder.path(), "chunk")[..] else { panic!("one chunk is saved") };
        let mut bytes = fs::read(path).unwrap();
        bytes[200] ^= 1;
        fs::write(path, bytes).unwrap();
        let (mut session, warnings) = start(&model, &state);
        assert!(main.checked(&mut session).0 <= all);
        assert!(warnings.try_recv().unwrap().contains("is unusable") && !path.exists());
    }
}

pub fn checkpoints_and_pauses_inside_a_chunk_change_no_answer(backend: Backend) {
    let check = |model: Model, on_disk: bool| {
        let (folder, mut options) = (tempfile::tempdir().unwrap(), options(backend));
        let mut oracle = load(&model, &options);
        options.state = on_disk.then(|| StateOptions::new(folder.path()));
        let (mut session, start) = (load(&model, &options), Conversation::new(1, 30));
        let [first, second] = [(1, 30), (2, 3)].map(|(seed, length)| {
            let mut conversation = start.clone();
            conversation.ask(seed, length);
            conversation
        });
        interrupt(&mut session, &first.prompt(&model), 30);
        for (conversation, least_cached) in [(first, 10), (second, 30)] {
            oracle.score(&[0], |_, _| {}).unwrap();
            let [answer, fresh] = [&mut session, &mut oracle].map(|it| conversation.answer(it));
            assert_eq!(fingerprint(&answer), fingerprint(&fresh));
            assert!(answer.stats.cached_tokens >= least_cached, "{:?}", answer.stats);
        }
    };
    check(open(HYBRID), true);
    check(open("gemma4/f16.gguf"), false);
}
