//! A draft head's drafts, which must change nothing but the speed.

use spillway_engine::{Backend, Drafts, ErrorKind, Model, Options, Prompt, Sampling};

use crate::conversation::fingerprint;
use crate::fixtures::*;
use crate::service::check_together;

pub const DRAFTING: [&str; 2] = ["qwen35/f16-drafts.gguf", "qwen4/hf"];

pub fn with_drafts(backend: Backend, drafts: Drafts) -> Options {
    let mut options = options(backend);
    options.drafts = drafts;
    options
}

/// A random head is right only by chance, so the draws are made to favour two tokens.
pub fn narrow(model: &Model, max_tokens: usize) -> Sampling {
    let mut sampling = model.sampling();
    (sampling.seed, sampling.max_tokens, sampling.logprobs) = (Some(3), Some(max_tokens), Some(2));
    sampling.logit_bias = vec![(70, 30.0), (71, 28.0)];
    sampling
}

pub fn drafts_change_no_answer(backend: Backend) {
    let (lengths, answer_tokens): (&[_], _) = match backend {
        Backend::Cpu => (&[Drafts::Fixed(1), Drafts::Fixed(4), Drafts::Auto], 60),
        _ => (&[Drafts::Fixed(2)], 16),
    };
    for model in DRAFTING.map(open) {
        let answers = |drafts| {
            let (mut session, mut tokens) =
                (load(&model, &with_drafts(backend, drafts)), random_tokens(20));
            // The second continues from the state that the first left.
            [answer_tokens, 4].map(|count| {
                let answer = session
                    .generate(&Prompt::from_tokens(tokens.clone()), &narrow(&model, count), go_on)
                    .unwrap();
                tokens.extend(answer.tokens.iter().chain(&[5]));
                answer
            })
        };
        let expected = answers(Drafts::Fixed(0));
        assert_eq!(expected[0].stats.drafted_tokens, 0);
        for &drafts in lengths {
            let found = answers(drafts);
            assert_eq!(
                found.each_ref().map(fingerprint),
                expected.each_ref().map(fingerprint),
                "{drafts:?}"
            );
            assert_eq!(found[1].stats.cached_tokens, expected[1].stats.cached_tokens);
            let stats = &found[0].stats;
            assert!(
                drafts == Drafts::Auto
                    || (1..stats.drafted_tokens).contains(&stats.accepted_drafts),
                "{stats:?}"
            );
        }
    }
}

#[test]
fn drafts_stop_at_the_end_of_the_context_in_the_smallest_budget() {
    for model in DRAFTING.map(open) {
        let (mut tight, prompt) =
            (tight_options(&model, Backend::Cpu), Prompt::from_tokens(random_tokens(377)));
        let answers = [4, 0].map(|drafts| {
            tight.drafts = Drafts::Fixed(drafts);
            load(&model, &tight).generate(&prompt, &narrow(&model, 100), go_on).unwrap()
        });
        assert_eq!(
            (answers[0].tokens.len(), fingerprint(&answers[0])),
            (23, fingerprint(&answers[1]))
        );
    }
}

#[test]
fn a_benchmark_takes_a_fixed_number_of_drafts_to_be_right() {
    let mut session = load(&open(DRAFTING[0]), &with_drafts(Backend::Cpu, Drafts::Fixed(2)));
    let stats = session
        .benchmark(&Prompt::from_tokens(random_tokens(9)), &random_tokens(30), go_on)
        .unwrap();
    assert_eq!((stats.generated_tokens, stats.drafted_tokens, stats.accepted_drafts), (30, 20, 20));
}

#[test]
fn drafts_are_refused_without_a_head_and_cost_nothing_when_off() {
    let error = open(HYBRID).plan(&with_drafts(Backend::Cpu, Drafts::Fixed(2))).err().unwrap();
    assert!(
        error.kind() == ErrorKind::Request && error.to_string().contains("no draft head"),
        "{error}"
    );
    let experts =
        |drafts| open(DRAFTING[0]).plan(&with_drafts(Backend::Cpu, drafts)).unwrap().experts();
    assert_eq!([Drafts::Auto, Drafts::Fixed(0)].map(experts), [32, 24]);
}

#[test]
fn a_head_in_a_file_of_its_own_is_taken_up_by_its_model_only() {
    let folder = tempfile::tempdir().unwrap();
    for (from, to) in [
        (HYBRID, "own.gguf"),
        ("qwen3/f16.gguf", "other.gguf"),
        ("qwen35/head/mtp-f16.gguf", "mtp-own.gguf"),
    ] {
        std::fs::copy(path(from), folder.path().join(to)).unwrap();
    }
    std::fs::write(folder.path().join("mtp-damaged.gguf"), "GGUF").unwrap();
    let [own, other] =
        ["own.gguf", "other.gguf"].map(|name| Model::open(folder.path().join(name)).unwrap());
    assert!(own.has_drafts() && own.unused_draft_head().is_none());
    assert!(!other.has_drafts() && other.unused_draft_head().is_some());
    let [drafted, plain] = [3, 0].map(|drafts| {
        let mut session = load(&own, &with_drafts(Backend::Cpu, Drafts::Fixed(drafts)));
        session.generate(&Prompt::from_tokens(random_tokens(20)), &narrow(&own, 20), go_on).unwrap()
    });
    assert!(drafted.stats.accepted_drafts > 0 && fingerprint(&drafted) == fingerprint(&plain));
}

#[test]
fn a_head_whose_tensors_do_not_fit_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(path(HYBRID), folder.path().join("m.gguf")).unwrap();
    for (name, cause) in [("nextn.enorm", "name its tensors"), ("nextn.hnorm", "has no tensor `")] {
        let mut head = std::fs::read(path("qwen35/head/mtp-f16.gguf")).unwrap();
        let start = head.windows(name.len()).position(|found| found == name.as_bytes()).unwrap();
        head[start] = b'x';
        std::fs::write(folder.path().join("mtp-m.gguf"), head).unwrap();
        let model = Model::open(folder.path().join("m.gguf")).unwrap();
        let note = model.unused_draft_head().unwrap().cause();
        assert!(
            !model.has_drafts() && note.contains("mtp-m.gguf") && note.contains(cause),
            "{note}"
        );
    }
}

#[test]
fn a_service_drafts_for_an_answer_that_is_alone() {
    for model in DRAFTING.map(open) {
        let mut options = with_drafts(Backend::Cpu, Drafts::Fixed(2));
        options.parallel = Some(2);
        // Two are decoded together, and then the third by itself.
        let prompts = [20, 21, 22].map(|tokens| Prompt::from_tokens(random_tokens(tokens)));
        let answers = check_together(&model, &options, &prompts, 12);
        assert!(answers[0].stats.drafted_tokens < answers[2].stats.drafted_tokens);
    }
}
