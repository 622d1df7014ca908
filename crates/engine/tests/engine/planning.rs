use spillway_engine::{Backend, ErrorKind, Size};

use crate::fixtures::*;

#[test]
fn a_plan_stays_in_its_budget_and_any_budget_under_the_minimum_is_refused() {
    let mut random = fastrand::Rng::with_seed(9);
    for model in [HYBRID, PLAIN, "qwen35/mixed.gguf"].map(open) {
        for _ in 0..20 {
            let mut options = options(Backend::Cpu);
            (options.context, options.threads) =
                (Some(random.usize(1..=2048)), Some(random.usize(1..32)));
            let minimum = model.plan(&options).unwrap().minimum_memory_bytes();
            for budget in [minimum, minimum + random.u64(..3_000_000)] {
                options.memory = Some(Size::Bytes(budget));
                let plan = model.plan(&options).unwrap();
                assert!(plan.items().iter().map(|item| item.bytes).sum::<u64>() <= budget);
                assert!(plan.expert_slots() > 0 && plan.prefill_chunk_tokens() > 0);
            }
            options.memory = Some(Size::Bytes(minimum - 1));
            assert_eq!(model.plan(&options).err().unwrap().kind(), ErrorKind::Budget);
        }
    }
}

#[test]
fn the_budget_that_an_error_suggests_works() {
    let (model, mut options) = (open(HYBRID), options(Backend::Cpu));
    options.memory = Some(Size::Bytes(0));
    let message = model.plan(&options).err().unwrap().to_string();
    let suggestion = message.split_once("Use --memory ").unwrap().1.trim_end_matches('.');
    options.memory = Some(suggestion.parse().unwrap());
    assert!(model.plan(&options).is_ok(), "{message}");
}

#[test]
fn an_automatic_budget_takes_no_more_than_the_model_can_use() {
    let (model, mut options) = (open(HYBRID), options(Backend::Auto));
    options.context = None;
    let plan = model.plan(&options).unwrap();
    assert_eq!((plan.expert_slots(), plan.context()), (plan.experts(), model.maximum_context()));
    assert!(plan.memory_bytes() < 2 * plan.minimum_memory_bytes());
    assert!(!plan.device().contains("llvmpipe"));
}
