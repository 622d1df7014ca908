//! The tiny models, and ways to run them.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use spillway_engine::{Backend, Event, Model, Options, Session, Size, TokenId};

/// One with recurrent state, and one without.
pub const HYBRID: &str = "qwen35/q8_0.gguf";
pub const PLAIN: &str = "qwen3/hf";

/// The other families: Granite, and those with windows, sparse attention, n-grams and a loop.
pub const OTHERS: [&str; 10] = [
    "granite/mlx-4bit",
    "gemma4/f16.gguf",
    "gpt-oss/hf",
    "qwen4/f16.gguf",
    "qwen3-next/hf-fp8",
    "inkling2/hf",
    "glm4/f16.gguf",
    "glm5/hf",
    "deepseek4/hf",
    "deepseek41/mxfp4.gguf",
];

/// Its first layer is dense, and so are three between those with experts.
const PARTLY_DENSE: &str = "qwen3/hf-dense";

pub fn every_family() -> impl Iterator<Item = Model> {
    [HYBRID, PLAIN, PARTLY_DENSE].into_iter().chain(OTHERS).map(open)
}

/// An emulated GPU would take many minutes for all, so it gets those with recurrent state, windows,
/// sparse attention and latents.
pub fn families_on(backend: Backend) -> Vec<Model> {
    let model = open(PLAIN);
    let plan = model.plan(&options(backend)).unwrap();
    if ["llvmpipe", "emulated"].iter().any(|name| plan.device().contains(name)) {
        return [HYBRID, "gemma4/f16.gguf", "qwen4/f16.gguf", "glm4/f16.gguf"].map(open).into();
    }
    every_family().collect()
}

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models").join(name)
}

pub fn open(name: &str) -> Model {
    Model::open(path(name)).unwrap()
}

pub fn options(backend: Backend) -> Options {
    let mut options = Options::default();
    (options.backend, options.context, options.threads) = (backend, Some(400), Some(2));
    options
}

/// The smallest budget that works.
pub fn tight_options(model: &Model, backend: Backend) -> Options {
    tighten(model, options(backend))
}

pub fn tighten(model: &Model, mut options: Options) -> Options {
    options.threads = Some(1);
    let plan = model.plan(&options).unwrap();
    options.memory = Some(Size::Bytes(plan.minimum_memory_bytes()));
    options.gpu_memory = plan.minimum_gpu_memory_bytes().map(Size::Bytes);
    options
}

pub fn load(model: &Model, options: &Options) -> Session {
    model.plan(options).unwrap().load(|_, _| {}).unwrap()
}

/// Panics if this machine lacks the back end.
pub fn require(backend: Backend) -> Backend {
    let plan = open(PLAIN).plan(&options(backend));
    let plan = plan.unwrap_or_else(|error| panic!("this test needs {backend:?}: {error}"));
    // The card stays open, since making a context takes longer than most tests.
    if backend == Backend::Cuda {
        std::mem::forget(plan);
    }
    backend
}

pub fn random_tokens(count: usize) -> Vec<TokenId> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| random.u32(..256)).collect()
}

pub fn all_logits(session: &mut Session, tokens: &[TokenId]) -> Vec<f32> {
    let mut all = Vec::new();
    session.score(tokens, |_, logits| all.extend(logits)).unwrap();
    all
}

pub fn bits(floats: &[f32]) -> Vec<u32> {
    floats.iter().map(|float| float.to_bits()).collect()
}

pub fn go_on(_: Event) -> ControlFlow<()> {
    ControlFlow::Continue(())
}
