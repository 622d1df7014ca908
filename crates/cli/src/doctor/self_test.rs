//! `spillway doctor --self-test`: the conformance suite, on the user's own hardware.

use std::panic;

use anyhow::{Result, bail};
use spillway_engine::{Backend, Options, doctor};
use spillway_reference::conformance::checks::{QUANTIZED_TOLERANCE, caught};
use spillway_reference::conformance::{BEHAVIOURS, Behaviour, Subject};

use crate::output::{explain, line, one_line};
use crate::usage::Usage;

/// The checks whose names have `filter`.
pub fn chosen(filter: &str) -> Result<Vec<(&'static str, Behaviour)>> {
    let chosen: Vec<_> =
        BEHAVIOURS.iter().copied().filter(|(name, _)| name.contains(filter)).collect();
    if chosen.is_empty() {
        return Err(Usage(format!("no check has {filter:?} in its name. Leave it out.")).into());
    }
    Ok(chosen)
}

pub fn run(backends: &[(Backend, &str, String)], options: &Options, filter: &str) -> Result<()> {
    let chosen = chosen(filter)?;
    // A check fails by panicking, and the report has its message.
    panic::set_hook(Box::new(|_| {}));
    let mut failures = 0;
    for (backend, name, description) in backends {
        line(format_args!("{name:8}{}", one_line(description)))?;
        let (backend, options) = (*backend, options.clone());
        let find = move || {
            doctor::device(backend, &options)
                .unwrap_or_else(|error| panic!("{}", explain(&error.into())))
        };
        let subject = Subject::of(find, QUANTIZED_TOLERANCE);
        for &(check, behaviour) in &chosen {
            match failure(behaviour, &subject) {
                None => line(format_args!("  ok      {check}"))?,
                Some(message) => {
                    failures += 1;
                    line(format_args!("  FAILED  {check}: {}", one_line(&message)))?;
                }
            }
        }
    }
    let checks = chosen.len() * backends.len();
    if failures > 0 || checks == 0 {
        bail!(
            "{failures} of {checks} checks failed. Use another --backend, and report this output."
        );
    }
    line(format_args!("All {checks} checks passed."))
}

fn failure(behaviour: Behaviour, subject: &Subject) -> Option<String> {
    caught(|| behaviour(subject)).err()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_back_end_that_rounds_more_than_it_may_fails_with_the_reason() {
        let cpu = || doctor::device(Backend::Cpu, &Options::default()).unwrap();
        let behaviour =
            spillway_reference::conformance::affine_products_match_the_reference_in_any_pieces;
        assert!(failure(behaviour, &Subject::of(cpu, 0.0)).unwrap().contains("relative error"));
    }
}
