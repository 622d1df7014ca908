//! What a request gets where it does not say.

use spillway_engine::{ChatOptions, Effort, Sampling};

/// What a request gets where it does not say. With none set, the model's own files decide.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Defaults {
    /// In place of [`spillway_engine::Model::sampling`]. A request changes the fields that it names.
    pub sampling: Option<Sampling>,
    /// These three mean what they do in [`ChatOptions`].
    pub reasoning: Option<bool>,
    pub effort: Option<Effort>,
    pub reasoning_budget: Option<usize>,
    /// For a conversation that does not open with a system or developer message.
    pub system: Option<String>,
}

impl Defaults {
    /// Whether reasoning is on or off. An amount of it turns it on.
    pub(crate) fn reasons(&self) -> Option<bool> {
        let budgeted = self.reasoning_budget.map(|tokens| tokens > 0);
        self.reasoning.or(budgeted).or(self.effort.map(|_| true))
    }

    /// An effort and a budget both say how long to reason, so a request's one replaces both.
    pub(crate) fn complete_reasoning(&self, options: &mut ChatOptions) {
        let variable = |name| options.variables.get(name);
        let has_amount = options.effort.is_some()
            || options.reasoning_budget.is_some()
            || variable("reasoning_effort").is_some();
        if has_amount {
            return;
        }
        let stated = variable("enable_thinking").and_then(|on| on.as_bool()).or(options.reasoning);
        if stated.is_none_or(|is_on| is_on && self.reasons() == Some(true)) {
            options.reasoning = options.reasoning.or(self.reasoning);
            (options.effort, options.reasoning_budget) = (self.effort, self.reasoning_budget);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use spillway_engine::Role;

    use super::*;
    use crate::testing::{fixture, translated};
    use crate::translation::Translate;
    use crate::{anthropic, ollama, openai};

    fn saved() -> Defaults {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.seed, sampling.max_tokens) = (0.25, Some(7), Some(99));
        sampling.stop = vec!["saved".into()];
        let (reasoning_budget, system) = (Some(50), Some("Saved.".into()));
        Defaults { sampling: Some(sampling), reasoning_budget, system, ..Defaults::default() }
    }

    /// For each route, a body that says nothing, and fields that say everything.
    fn routes() -> [(Translate, Value, Value); 5] {
        let hello = json!({"messages": [{"role": "user", "content": "Hello"}]});
        let options = json!({"temperature": 1, "seed": -1, "num_predict": -1, "stop": []});
        let ollamas = json!({"options": options, "think": false});
        let openais = json!({"reasoning_effort": "none", "max_tokens": -1});
        [
            (openai::chat, hello.clone(), openais.clone()),
            (openai::responses, json!({"input": "Hello"}), openais),
            (anthropic::messages, hello.clone(), json!({"thinking": {"type": "disabled"}})),
            (ollama::chat, hello, ollamas.clone()),
            (ollama::generate, json!({"prompt": "Hello"}), ollamas),
        ]
    }

    #[test]
    fn every_route_takes_the_defaults_and_a_requests_own_values_win() {
        let model = fixture();
        for (translate, mut body, mut own) in routes() {
            let silent = translated(&model, &saved(), translate, &body);
            assert_eq!(Some(silent.sampling), saved().sampling, "{body}");
            assert_eq!(silent.options.reasoning_budget, Some(50), "{body}");
            assert_ne!(silent.options.reasoning, Some(false), "{body}");
            assert_eq!(silent.messages[0].role, Role::System, "{body}");
            assert_eq!((silent.messages.len(), &*silent.messages[0].content), (2, "Saved."));

            let fields = body.as_object_mut().unwrap();
            let mut common = json!({"temperature": 1, "seed": -1, "stop": [], "system": "Own."});
            fields.append(common.as_object_mut().unwrap());
            fields.insert("max_tokens".into(), 5.into());
            fields.append(own.as_object_mut().unwrap());
            let request = translated(&model, &saved(), translate, &body);
            let (sampling, options) = (request.sampling, request.options);
            assert_eq!((sampling.temperature, sampling.seed), (1.0, None), "{body}");
            assert!(sampling.stop.is_empty() && sampling.max_tokens != Some(99), "{body}");
            assert_eq!((options.reasoning, options.reasoning_budget), (Some(false), None));
            assert_eq!((request.messages.len(), &*request.messages[0].content), (2, "Own."));
        }
    }

    #[test]
    fn a_request_that_asks_for_reasoning_is_not_held_to_defaults_that_have_none() {
        let off = Defaults { reasoning: Some(false), reasoning_budget: Some(0), ..saved() };
        let ask = |defaults: &Defaults, key: &str, value: Value| {
            let body = json!({"messages": [{"role": "user", "content": "Hello"}], key: value});
            let options = translated(&fixture(), defaults, openai::chat, &body).options;
            (options.reasoning, options.reasoning_budget)
        };
        assert_eq!(ask(&off, "user", "silent".into()), (Some(false), Some(0)));
        assert_eq!(ask(&off, "reasoning_budget", 9.into()), (None, Some(9)));
        assert_eq!(ask(&off, "chat_template_kwargs", json!({"enable_thinking": true})).1, None);
        assert_eq!(ask(&saved(), "reasoning_effort", "high".into()), (Some(true), None));
    }
}
