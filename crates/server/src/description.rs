//! What clients are told of a model.

use spillway_engine::{Model, Sampling, Weights};

use crate::Defaults;

/// What clients are told of a model. It is small, so it can be kept while the model is not.
#[derive(Clone, Debug)]
pub struct Description {
    pub(crate) family: String,
    pub(crate) weights: Weights,
    pub(crate) context: usize,
    /// In Ollama's words.
    pub(crate) capabilities: Vec<&'static str>,
    pub(crate) template: String,
    pub(crate) sampling: Sampling,
    pub(crate) system: Option<String>,
}

impl Description {
    /// Without a `context`, it is the longest that the model was made for.
    pub fn new(model: &Model, defaults: &Defaults, context: Option<usize>) -> Self {
        let abilities = [
            ("completion", true),
            ("tools", model.calls_tools()),
            ("insert", model.fills_in()),
            ("thinking", model.reasons()),
            ("vision", model.check_vision().is_ok()),
        ];
        Self {
            family: model.family().into(),
            weights: model.weights().clone(),
            context: context.unwrap_or(usize::MAX).min(model.maximum_context()),
            capabilities: abilities.iter().filter(|(_, has)| *has).map(|(name, _)| *name).collect(),
            template: model.template_source().unwrap_or_default().into(),
            sampling: defaults.sampling.clone().unwrap_or_else(|| model.sampling()),
            system: defaults.system.clone(),
        }
    }
}
