//! [`Router`], as it is defined.

use spillway_ops::{Groups, Router, Score};

use crate::math;

/// One token's `picks` experts and their weights, in router order.
pub fn pick(
    router: &Router,
    vectors: &[Vec<f32>],
    logits: &[f32],
    picks: usize,
) -> Vec<(usize, f32)> {
    let logits = Vec::from_iter(logits.iter().map(|&logit| comparable(logit.into())));
    let each = |score: fn(f32) -> f32| logits.iter().map(move |&x| f64::from(score(x as f32)));
    let scores = match router.score {
        Score::Softmax => math::softmax(&logits),
        Score::Sigmoid => each(math::sigmoid).collect(),
        Score::SqrtSoftplus => each(math::softplus).map(f64::sqrt).collect(),
    };
    let mut priorities = if router.ranks_logits() { logits } else { scores.clone() };
    if let Some(bias) = router.selection_bias {
        priorities.iter_mut().zip(&vectors[bias.0]).for_each(|(x, &bias)| *x += f64::from(bias));
    }
    if let Some(groups) = router.groups {
        keep_groups(groups, &mut priorities);
    }
    let order = &ranked(&priorities)[..picks];
    let picked: f64 = order.iter().map(|&expert| scores[expert]).sum();
    let total = if router.normalize { picked + f64::from(Router::EPSILON) } else { 1.0 };
    let weight = |expert: usize| {
        let own = router.expert_scales.map_or(1.0, |scales| vectors[scales.0][expert]);
        (scores[expert] / total) as f32 * router.scale * own
    };
    order.iter().map(|&expert| (expert, weight(expert))).collect()
}

fn keep_groups(groups: Groups, priorities: &mut [f64]) {
    let size = priorities.len() / groups.count;
    let sum = |group: &[f64]| ranked(group)[..groups.summed].iter().map(|&at| group[at]).sum();
    let sums: Vec<f64> = priorities.chunks(size).map(sum).collect();
    for group in &ranked(&sums)[groups.kept..] {
        priorities[group * size..][..size].fill(f64::NEG_INFINITY);
    }
}

/// The indices of `values`, from the highest down.
fn ranked(values: &[f64]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| comparable(values[b]).total_cmp(&comparable(values[a])));
    order
}

/// `max` turns a NaN into minus infinity; adding zero makes the two zeros tie.
fn comparable(value: f64) -> f64 {
    value.max(f64::NEG_INFINITY) + 0.0
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use spillway_ops::VectorId;

    use super::*;

    /// What transformers' `module` means by these settings.
    fn router(module: &str, settings: &Value) -> Router {
        let count = |key: &str| settings[key].as_u64().map(|count| count as usize);
        let (score, summed) = match (module, settings["scoring_func"].as_str()) {
            ("DeepseekV2TopkRouter", _) => (Score::Softmax, 1),
            (_, Some("sqrtsoftplus")) => (Score::SqrtSoftplus, 2),
            _ => (Score::Sigmoid, 2),
        };
        let groups = count("n_group").zip(count("topk_group"));
        Router {
            score,
            selection_bias: Some(VectorId(0)),
            groups: groups.map(|(count, kept)| Groups { count, kept, summed }),
            normalize: settings["norm_topk_prob"] != false,
            scale: settings["routed_scaling_factor"].as_f64().unwrap() as f32,
            expert_scales: None,
        }
    }

    #[test]
    fn routers_pick_and_weigh_as_those_of_transformers_do() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/routers.jsonl");
        let lines = std::fs::read_to_string(path).unwrap();
        assert_eq!(lines.lines().count(), 6);
        for case in lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            let [bias, logits, weights] = ["bias", "logits", "weights"]
                .map(|key| serde_json::from_value::<Vec<Vec<f32>>>(case[key].clone()).unwrap());
            let (module, settings) = (case["module"].as_str().unwrap(), &case["settings"]);
            let picks = settings["num_experts_per_tok"].as_u64().unwrap() as usize;
            for (logits, expected) in logits.iter().zip(weights) {
                let mut found = vec![0.0; logits.len()];
                for (expert, weight) in pick(&router(module, settings), &bias, logits, picks) {
                    found[expert] = weight;
                }
                let is_close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5);
                assert!(is_close, "{module}, {settings}: {found:?}, not {expected:?}");
            }
        }
    }
}
