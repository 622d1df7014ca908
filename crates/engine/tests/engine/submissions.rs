//! Submissions to a GPU are bounded by their work, which changes no result.

use std::sync::{Arc, Mutex};

use spillway_engine::{Backend, Model, Prompt};
use spillway_gpu::{Fate, Gpu};

use crate::fixtures::*;

/// The bits of the logits after `prompt`, and the work of each submission.
fn read(model: &Model, prompt: &Prompt, limit: usize) -> (Vec<u32>, Vec<usize>) {
    let works = Arc::new(Mutex::new(Vec::new()));
    let shared = works.clone();
    let plan = model.plan(&options(Backend::Gpu)).unwrap().with_devices(Box::new(move || {
        let works = shared.clone();
        Ok(Box::new(Gpu::find(true)?.like(|it| it.work_limit = limit).with_watcher(
            move |submission| {
                works.lock().unwrap().push(submission.work);
                Fate::Run
            },
        )))
    }));
    let mut session = plan.unwrap().load(|_, _| {}).unwrap();
    works.lock().unwrap().clear();
    let logits = bits(session.next_logits(prompt).unwrap());
    (logits, works.lock().unwrap().clone())
}

#[test]
#[ignore = "needs a GPU adapter"]
fn long_prompts_and_images_are_cut_into_short_submissions_with_the_same_bits() {
    // The limits are above what is never cut: one tile of a product, and a kernel that only changes
    // floats, such as a tower's softmax.
    let text = |name| ((open(name), Prompt::from_tokens(random_tokens(150))), 3 << 20);
    let image = (crate::images::example(), 20 << 20);
    for ((model, prompt), limit) in [text("qwen4/f16.gguf"), text("gpt-oss/hf"), image] {
        let [whole, cut] = [usize::MAX / 2, limit].map(|limit| read(&model, &prompt, limit));
        assert!(whole.0 == cut.0);
        let [whole, cut] = [whole.1, cut.1].map(|works| works.into_iter().max().unwrap());
        assert!(whole > 2 * limit && cut <= limit, "{whole} and {cut}, for {limit}");
    }
}
