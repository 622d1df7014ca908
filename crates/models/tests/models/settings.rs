//! Edited configurations give what transformers gives, or are refused.

use std::collections::HashMap;
use std::fs;

use serde_json::Value;

use crate::logits::{LARGEST_ERROR, largest_error, run, tokens};
use crate::refusals::Copied;
use crate::{FAMILIES, fixture, load};

const TOKENS: usize = 28;

/// Some changes, and transformers' logits unless it fails.
type Case = (Vec<Vec<Value>>, Option<Vec<f32>>);

/// Each change is a path of keys, and then a value unless the key is to be removed.
fn apply(mut config: Value, changes: &[Vec<Value>]) -> Value {
    for change in changes {
        let path: Vec<String> = serde_json::from_value(change[0].clone()).unwrap();
        let (last, outer) = path.split_last().unwrap();
        let section = outer.iter().fold(&mut config, |section, key| &mut section[key]);
        match change.get(1) {
            Some(value) => section[last] = value.clone(),
            None => _ = section.as_object_mut().unwrap().remove(last),
        }
    }
    config
}

#[test]
fn a_setting_that_is_missing_null_mistyped_or_added_never_gives_other_logits_than_transformers() {
    let mut wrong = Vec::new();
    // transformers has no DeepSeek V4.1.
    for family in FAMILIES.into_iter().filter(|&family| family != "deepseek41") {
        let (copied, tokens) =
            (Copied::new(family), tokens(&fixture(family).join("hf.tokens.json")));
        let lines = fs::read_to_string(fixture(family).join("settings.jsonl")).unwrap();
        let cases: Vec<Case> =
            lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let (folder, unedited) = (copied.folder.path(), cases[0].1.as_ref().unwrap());
        // Most edits leave the model as it is, and it need not run again.
        let mut logits = HashMap::new();
        for (changes, expected) in &cases {
            let config = apply(copied.config.clone(), changes);
            fs::write(folder.join("config.json"), config.to_string()).unwrap();
            let Ok(model) = load(folder) else {
                assert!(!changes.is_empty() && !format!("{changes:?}").contains("a_note"));
                continue;
            };
            let found = logits.entry(format!("{model:?}")).or_insert_with(|| {
                let all = run(folder, &tokens[..TOKENS], TOKENS, TOKENS);
                all[(TOKENS - 1) * model.vocabulary_size()..][..unedited.len()].to_vec()
            });
            // transformers also fails on settings that have no part in the arithmetic.
            if largest_error(found, expected.as_ref().unwrap_or(unedited)) >= LARGEST_ERROR {
                wrong.push(format!("{family}: {}", Value::from(changes.clone())));
            }
        }
        assert!(logits.len() > 2, "{family} takes hardly any edit");
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
