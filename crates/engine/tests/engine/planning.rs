use spillway_engine::{Backend, Bytes, ErrorKind, Fix, Model, Setting, Size};

use crate::fixtures::*;
use crate::lists::{FLASH_NEXT, GEMMA4};

#[test]
#[ignore = "needs the published files in ../shared"]
fn the_published_gemma_fits_in_two_gigabytes_and_flash_next_in_six() {
    for (published, bytes, context) in
        [(GEMMA4, 2_000_000_000, 4096), (FLASH_NEXT, 6_000_000_000, 32_768)]
    {
        let tensors = published.listed("mlx-4bit");
        let folder = published.write_folder(&tensors, "config.mlx-4bit.json");
        let mut options = options(Backend::Cpu);
        (options.memory, options.context, options.threads) =
            (Some(Size::Bytes(bytes)), Some(context), Some(8));
        // These folders have no tokenizer, which takes less than this.
        options.reserved_bytes = 40_000_000;
        let plan = Model::open(folder.path()).unwrap().plan(&options).unwrap();
        assert!(plan.expert_slots() >= 40, "{:?}", plan.items());
    }
}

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
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn auto_passes_over_cuda_with_the_reason_if_the_budget_is_too_small_for_its_driver() {
    let least = open(HYBRID).plan(&options(require(Backend::Cuda))).unwrap().minimum_memory_bytes();
    let (model, mut options) = (open(HYBRID), options(Backend::Auto));
    options.memory = Some(Size::Bytes(least - 1));
    let plan = model.plan(&options).unwrap();
    assert_ne!(plan.backend(), "cuda");
    let reason = format!("CUDA needs a memory budget of {}", Bytes(least).rounded_up());
    assert!(plan.choice().is_some_and(|it| it.is_news() && it.to_string().contains(&reason)));
    let mut hopeless = options.clone();
    hopeless.memory = Some(Size::Bytes(0));
    let line = model.plan(&hopeless).err().unwrap().to_string();
    assert!(
        line.contains(&reason) && line.contains(". On the CPU, `Options::memory` 0B"),
        "{line}"
    );
    options.gpu_memory = Some(Size::Bytes(1 << 30));
    assert_eq!(model.plan(&options).err().unwrap().kind(), ErrorKind::Budget);
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn a_cuda_card_and_its_second_cache_stay_in_their_budgets() {
    require(Backend::Cuda);
    let model = open(HYBRID);
    let roomy = model.plan(&options(Backend::Cuda)).unwrap();
    assert_eq!((roomy.expert_slots(), roomy.host_expert_slots()), (roomy.experts(), 0));

    let mut options = tight_options(&model, Backend::Cuda);
    let tight = model.plan(&options).unwrap();
    let least = [tight.minimum_memory_bytes(), tight.minimum_gpu_memory_bytes().unwrap()];
    let host_slots = [0, 100_000, 100_000_000].map(|spare_bytes| {
        options.memory = Some(Size::Bytes(least[0] + spare_bytes));
        let plan = model.plan(&options).unwrap();
        for (on_gpu, budget) in [(false, least[0] + spare_bytes), (true, least[1])] {
            let items = plan.items().into_iter().filter(|item| item.on_gpu == on_gpu);
            assert!(items.map(|item| item.bytes).sum::<u64>() <= budget);
        }
        plan.host_expert_slots()
    });
    assert_eq!([host_slots[0], host_slots[2]], [0, roomy.experts()]);
    assert!((1..roomy.experts()).contains(&host_slots[1]));

    options.gpu_memory = Some(Size::Bytes(least[1] - 1));
    let error = model.plan(&options).err().unwrap();
    assert!(
        error.kind() == ErrorKind::Budget
            && matches!(error.fixes()[0], Fix::Set(Setting::GpuMemory, _))
    );
}

#[test]
fn the_budget_that_an_error_suggests_works() {
    let (model, mut options) = (open(HYBRID), options(Backend::Cpu));
    options.memory = Some(Size::Bytes(0));
    let error = model.plan(&options).err().unwrap();
    let [Fix::Set(Setting::Memory, budget)] = error.fixes() else { panic!("{error}") };
    options.memory = Some(budget.parse().unwrap());
    assert!(model.plan(&options).is_ok(), "{error}");
    let line = error.to_string();
    assert!(line.starts_with("`Options::memory` 0B is too small"), "{line}");
    assert!(line.ends_with(&format!("context. Set `Options::memory` to {budget}.")), "{line}");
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
