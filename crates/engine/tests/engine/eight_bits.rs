//! Keys and values as bytes.

use spillway_engine::{Backend, KeyValueBits, Options, StateOptions};

use crate::conversation::{Conversation, fingerprint, long_options};
use crate::exactness::mean_kl;
use crate::fixtures::*;

fn narrow(mut options: Options) -> Options {
    options.key_value_bits = KeyValueBits::Eight;
    options
}

#[test]
fn they_stay_close_to_transformers_and_do_not_depend_on_the_budget() {
    stay_close(Backend::Cpu, &["qwen35", "qwen3", "granite"]);
}

#[test]
#[ignore = "needs an NVIDIA card or the emulated driver"]
fn they_do_so_on_cuda_and_in_its_windows_and_sparse_attention() {
    stay_close(require(Backend::Cuda), &["qwen35", "gpt-oss", "qwen4"]);
}

#[test]
#[ignore = "needs a GPU adapter"]
fn they_do_so_on_wgpu() {
    stay_close(require(Backend::Gpu), &["qwen4"]);
}

fn stay_close(backend: Backend, families: &[&str]) {
    for family in families {
        let read = |name| std::fs::read(path(&format!("{family}/hf.{name}"))).unwrap();
        let tokens: Vec<_> = serde_json::from_slice(&read("tokens.json")).unwrap();
        let expected: Vec<_> =
            read("f32").as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        let model = open(&format!("{family}/hf"));
        let [roomy, tight] = [options(backend), tight_options(&model, backend)]
            .map(|options| all_logits(&mut load(&model, &narrow(options)), &tokens));
        let kl = mean_kl(&expected, &roomy, model.vocabulary_size());
        assert!((1e-6..1e-3).contains(&kl), "{family}: {kl}");
        assert_eq!(bits(&roomy), bits(&tight));
    }
}

#[test]
fn they_are_restored_exactly_and_never_mixed_with_wider_ones() {
    for model in [HYBRID, PLAIN].map(open) {
        let (folder, mut wide) = (tempfile::tempdir().unwrap(), long_options(Backend::Cpu));
        wide.state = Some(StateOptions::new(folder.path()));
        let mut conversation = Conversation::new(0, 300);
        conversation.ask(1, 40).answer(&mut load(&model, &wide));
        let [fresh, restored] =
            [0, 1].map(|_| conversation.answer(&mut load(&model, &narrow(wide.clone()))));
        assert!(fresh.stats.cached_tokens == 0 && restored.stats.cached_tokens > 300);
        assert_eq!(fingerprint(&fresh), fingerprint(&restored));
    }
}

#[test]
fn they_lower_the_minimum_budget() {
    let (model, wide) = (open(PLAIN), long_options(Backend::Cpu));
    let minimum = |options| model.plan(&options).unwrap().minimum_memory_bytes();
    // Two layers of two heads save 56 of their 128 bytes for a position.
    assert!(minimum(wide.clone()) - minimum(narrow(wide)) >= 2048 * 4 * 56);
}
