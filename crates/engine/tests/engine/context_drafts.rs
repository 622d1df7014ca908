//! Drafts from the context, which must change nothing but the speed.

use std::ops::ControlFlow;

use serde_json::json;
use spillway_engine::{
    Answer, Backend, ChatOptions, Drafts, Event, FinishReason, KeyValueBits, Message, Model,
    Options, Prompt, Role, Sampling, Session, StateOptions, Stats,
};

use crate::conversation::{fingerprint, sampling};
use crate::drafts::{DRAFTING, narrow, with_drafts};
use crate::fixtures::*;
use crate::service::check_together;

pub const LONGEST: Drafts = Drafts::Context(15);

/// Nothing but one token, so that every guess is right once it has begun.
fn monotonous(model: &Model, tokens: usize) -> Sampling {
    let mut sampling = sampling(model, tokens);
    sampling.logit_bias = vec![(70, 100.0)];
    sampling
}

/// Gives the same answers with drafts and without, and the figures of those with.
fn compare(
    model: &Model,
    options: impl Fn(Drafts) -> Options,
    converse: impl Fn(&mut Session) -> Vec<Answer>,
) -> Vec<Stats> {
    let [plain, drafted] =
        [Drafts::Fixed(0), LONGEST].map(|drafts| converse(&mut load(model, &options(drafts))));
    for (number, (plain, drafted)) in plain.iter().zip(&drafted).enumerate() {
        let [expected, found] = [plain, drafted]
            .map(|it| (fingerprint(it), &it.text, it.finish_reason, it.stats.cached_tokens));
        assert_eq!(found, expected, "answer {number} of {}", model.family());
        assert_eq!(plain.stats.drafted_tokens, 0);
    }
    drafted.into_iter().map(|answer| answer.stats).collect()
}

/// Each answer goes on from the state that the one before left.
fn in_turn(session: &mut Session, tokens: &mut Vec<u32>, sampling: &Sampling) -> Answer {
    let answer = session.generate(&Prompt::from_tokens(tokens.clone()), sampling, go_on).unwrap();
    tokens.extend(&answer.tokens);
    answer
}

/// The wrong guesses reach past position 256, where the windows' rings begin again.
pub fn drafts_from_the_context_change_no_answer(backend: Backend) {
    // Emulated GPUs are slow.
    let (models, lengths): (Vec<_>, _) = match backend {
        Backend::Cpu => (every_family().chain(DRAFTING.map(open)).collect(), [20, 40, 45]),
        _ => (["gpt-oss/hf", "qwen4/f16.gguf"].map(open).into(), [4, 6, 19]),
    };
    for model in models {
        let options = |drafts| tighten(&model, with_drafts(backend, drafts));
        let stats = compare(&model, options, |session| {
            let tokens = &mut Vec::from_iter(5..250);
            let samplings = [sampling, narrow, monotonous].into_iter().zip(lengths);
            samplings.map(|(it, length)| in_turn(session, tokens, &it(&model, length))).collect()
        });
        let [wrong, mixed, right] = [0, 1, 2].map(|at| &stats[at]);
        assert!(wrong.accepted_drafts * 4 < wrong.drafted_tokens, "{wrong:?}");
        assert!(mixed.accepted_drafts < mixed.drafted_tokens, "{mixed:?}");
        assert!(mixed.accepted_drafts > 0 || backend != Backend::Cpu, "{mixed:?}");
        assert!(right.accepted_drafts as usize * 2 > lengths[2], "{right:?}");
        assert_eq!(
            (right.generated_tokens, right.cached_tokens + 1),
            (lengths[2], right.prompt_tokens)
        );
    }
}

#[test]
fn they_leave_sound_checkpoints_and_stop_at_the_end_of_the_context() {
    for (model, bits) in every_family().zip([KeyValueBits::Sixteen, KeyValueBits::Eight].repeat(9))
    {
        let folder = tempfile::tempdir().unwrap();
        let options = |drafts| {
            let mut options = with_drafts(Backend::Cpu, drafts);
            options.state = Some(StateOptions::new(folder.path().join(format!("{drafts:?}"))));
            options.key_value_bits = bits;
            tighten(&model, options)
        };
        let stats = compare(&model, options, |session| {
            let tokens = &mut random_tokens(320);
            let first = in_turn(session, tokens, &narrow(&model, 40));
            // Scoring empties a session, and saves what it held.
            session.score(&[0], |_, _| {}).unwrap();
            vec![first, in_turn(session, tokens, &monotonous(&model, 100))]
        });
        assert!(stats.iter().all(|stats| stats.accepted_drafts > 0), "{stats:?}");
        assert_eq!((stats[1].cached_tokens, stats[1].generated_tokens), (359, 40));
    }
}

#[test]
fn a_stop_string_a_cancellation_or_a_schema_cuts_a_run_short() {
    for model in [HYBRID, "gemma4/f16.gguf"].map(open) {
        let options = |drafts| {
            let mut options = with_drafts(Backend::Cpu, drafts);
            options.constraints = true;
            options
        };
        let letter = std::str::from_utf8(model.token_bytes(70)).unwrap();
        let stats = compare(&model, options, |session| {
            let (tokens, mut stopping) = (&mut vec![70; 9], monotonous(&model, 50));
            stopping.stop = vec![letter.repeat(6)];
            let stopped = in_turn(session, tokens, &stopping);

            let mut drawn = 0;
            let cancel = |event: Event| {
                drawn += usize::from(matches!(event, Event::Token(_)));
                if drawn < 7 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            };
            let prompt = Prompt::from_tokens(tokens.clone());
            let cancelled = session.generate(&prompt, &monotonous(&model, 50), cancel).unwrap();
            assert_eq!(cancelled.finish_reason, FinishReason::Cancelled);
            tokens.extend(&cancelled.tokens);
            let next = in_turn(session, tokens, &narrow(&model, 9));

            let mut chat = ChatOptions::default();
            chat.reasoning = Some(false);
            chat.schema = Some(json!({"type": "array", "minItems": 3, "maxItems": 3,
                "items": {"type": "string", "maxLength": 5}}));
            let prompt = model.chat_prompt(&[Message::new(Role::User, letter.repeat(20))], &chat);
            let listed = session.generate(&prompt.unwrap(), &monotonous(&model, 60), go_on);
            vec![stopped, cancelled, next, listed.unwrap()]
        });
        assert_eq!([stats[0].generated_tokens, stats[1].generated_tokens], [6, 7]);
        for stats in [&stats[0], &stats[1], &stats[3]] {
            assert!((1..stats.drafted_tokens).contains(&stats.accepted_drafts), "{stats:?}");
        }
    }
}

#[test]
fn they_are_on_by_default_but_not_for_random_tokens() {
    let mut session = load(&open(PLAIN), &options(Backend::Cpu));
    let (prompt, others) = (random_tokens(100), random_tokens(99));
    let mut time = |tokens| session.benchmark(&Prompt::from_tokens(prompt.clone()), tokens, go_on);
    assert_eq!(time(&others).unwrap().drafted_tokens, 0);
    let repeated = time(&prompt).unwrap();
    assert!(repeated.accepted_drafts > 0 && repeated.draft_seconds > 0.0, "{repeated:?}");
}

#[test]
fn a_service_makes_them_for_an_answer_that_is_alone() {
    let prompt = Prompt::from_tokens(Vec::from_iter(0..256));
    let options = with_drafts(Backend::Cpu, LONGEST);
    assert!(check_together(&open(HYBRID), &options, &[prompt], 12)[0].stats.drafted_tokens > 0);
}

#[test]
fn they_add_nothing_to_the_smallest_budget_and_never_call_the_allocator() {
    for model in [HYBRID, PLAIN, DRAFTING[0]].map(open) {
        let plan = |drafts| model.plan(&with_drafts(Backend::Cpu, drafts)).unwrap();
        let without = Drafts::Fixed(model.has_drafts().into());
        assert_eq!(plan(Drafts::Auto).minimum_memory_bytes(), plan(without).minimum_memory_bytes());
        for drafts in [Drafts::Auto, LONGEST] {
            let mut session = load(&model, &tighten(&model, with_drafts(Backend::Cpu, drafts)));
            let tokens = [random_tokens(30), random_tokens(31), random_tokens(30)].concat();
            let prompt = Prompt::from_tokens(tokens.clone());
            let [_, short, long] = [91, 1, 91].map(|length| {
                let decode = || _ = session.benchmark(&prompt, &tokens[..length], go_on).unwrap();
                allocation_counter::measure(decode).count_total
            });
            assert_eq!(short, long);
        }
    }
}
