//! How many submissions a token takes, and those that a driver abandons.

use std::sync::{Arc, Mutex};

use spillway_formats::{Encoding, Float};
use spillway_gpu::{Fate, Gpu};
use spillway_ops::{
    Backend, Device, Error, Mixture, Operation, Result, Rows, SequenceId, Shares, State,
};
use spillway_reference::conformance::Weights;

use crate::gpu;

const F32: Encoding = Encoding::Float(Float::F32);

/// A GPU that abandons the run of commands of this number, and the number that it has been given.
fn abandoning(victim: usize) -> (Gpu, Arc<Mutex<usize>>) {
    let seen = Arc::new(Mutex::new(0));
    let count = seen.clone();
    let gpu = gpu().with_watcher(move |submission| {
        let mut seen = count.lock().unwrap();
        let index = victim.checked_sub(*seen).filter(|&index| index < submission.runs);
        *seen += submission.runs;
        index.map_or(Fate::Run, |index| Fate::Abandon(index..index + 1))
    });
    (gpu, seen)
}

fn rows(start: usize, width: usize) -> Rows {
    Rows { start, count: 1, width }
}

/// The host waits at most once for each submission, so this bounds the waits too.
#[test]
#[ignore = "needs a GPU adapter"]
fn a_streamed_token_takes_a_submission_for_each_layer_and_wave_of_misses() {
    const LAYERS: usize = 6;
    let mut weights = Weights::new(7);
    let (norm, matrix) = (weights.norm(32), weights.dense(32, 32, F32));
    let mixtures = [(); LAYERS].map(|()| {
        let experts = (0..8).map(|_| weights.expert(32, 32, [F32; 3])).collect();
        weights.mixture(Mixture::plain(experts, 2, true))
    });
    let shares = Shares { tokens: 1, scratch_floats: 104, slots: 24, ..Shares::default() };
    let [residual, x, out, logits] = [rows(0, 32), rows(32, 32), rows(64, 32), rows(96, 8)];
    for variant in [|gpu| gpu, |gpu: Gpu| gpu.like(|it| it.imports = false)] {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let shared = seen.clone();
        let gpu = Box::new(variant(gpu()).with_watcher(move |submission| {
            // The pulses of a wait for the disk have no work.
            shared.lock().unwrap().extend((submission.work > 0).then_some(submission.runs));
            Fate::Run
        }));
        let mut backend = gpu.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
        backend.reserve(shares).unwrap();
        // In each layer: two misses, none, and one.
        for (picks, misses) in [([0, 1], 2), ([0, 1], 0), ([1, 2], 1)] {
            let mut floats = [0.5; 104];
            picks.iter().for_each(|pick| floats[logits.start + pick] = 1.0);
            backend.check().unwrap();
            seen.lock().unwrap().clear();
            backend.write(rows(0, 104), &floats);
            backend.run(Operation::BeginPass { tokens: 1 }).unwrap();
            for mixture in mixtures {
                backend.run(Operation::RmsNorm { out: x, x: residual, norm }).unwrap();
                (0..20).for_each(|_| backend.run(Operation::Project { out, x, matrix }).unwrap());
                backend.run(Operation::Route { mixture, logits }).unwrap();
                backend.run(Operation::Mix { residual, x, scale: 1.0 }).unwrap();
            }
            backend.run(Operation::EndPass).unwrap();
            backend.read(residual, &mut [0.0; 32]).unwrap();

            // One more ends the pass.
            let runs = seen.lock().unwrap().clone();
            assert!((LAYERS + 1..=LAYERS * (1 + misses) + 1).contains(&runs.len()), "{runs:?}");
            assert!(misses > 0 || runs.iter().all(|&runs| runs <= 2), "{runs:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn no_result_reaches_the_host_after_any_run_of_commands_is_abandoned() {
    let mut weights = Weights::new(6);
    let experts = (0..2).map(|_| weights.expert(32, 32, [F32; 3]));
    let experts = experts.collect();
    let mixture = weights.mixture(Mixture::plain(experts, 1, true));
    let state = weights.state(State::KeyValues { heads: 1, head_width: 16 });
    let positions = |positions| Shares::positions_for(1, positions);
    let shares = Shares { positions: positions(512), tokens: 1, scratch_floats: 66, slots: 2 };

    // Dense weights, an expert, state that is restored and moved, and both ways back to the host.
    let run = |gpu: Gpu, seen: &Mutex<usize>, victim: usize| -> Result<()> {
        let is_sound = || assert!(*seen.lock().unwrap() <= victim, "{victim} went unnoticed");
        let gpu = Box::new(gpu.like(|it| (it.imports, it.pins) = (false, false)));
        let mut backend = gpu.load(&weights.manifest, weights.open(), shares, &mut |_| ())?;
        let mut steps = || {
            backend.reserve(Shares { positions: positions(256), ..shares })?;
            backend.restore(SequenceId(0), state, 0..1, &[7; 64])?;
            backend.reserve(shares)?;
            backend.write(rows(0, 66), &[0.5; 66]);
            backend.run(Operation::BeginPass { tokens: 1 })?;
            backend.run(Operation::Route { mixture, logits: rows(64, 2) })?;
            backend.run(Operation::Mix { residual: rows(0, 32), x: rows(32, 32), scale: 1.0 })?;
            backend.run(Operation::EndPass)?;
            backend.read(rows(0, 32), &mut [0.0; 32])?;
            is_sound();
            let mut saved = [0; 64];
            backend.save(SequenceId(0), state, 0..1, &mut saved)?;
            is_sound();
            assert_eq!(saved, [7; 64]);
            backend.run(Operation::Swiglu { gate: rows(0, 32), up: rows(32, 32) })?;
            backend.start();
            backend.check()
        };
        steps().inspect_err(|_| assert!(backend.check().is_err()))
    };
    let (sound, seen) = abandoning(usize::MAX);
    run(sound, &seen, usize::MAX).unwrap();
    let runs = *seen.lock().unwrap();
    assert!(runs >= 10, "{runs}");
    for victim in 0..runs {
        let (gpu, seen) = abandoning(victim);
        let result = run(gpu, &seen, victim);
        // A shorter wait for the disk has fewer pulses.
        if victim >= 10 && *seen.lock().unwrap() <= victim {
            break;
        }
        assert!(
            matches!(&result, Err(Error::Device(fault)) if fault.cause.contains("abandoned")),
            "{victim}: {result:?}"
        );
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn one_that_is_abandoned_is_noticed_after_thousands_more() {
    let weights = Weights::new(0);
    let shares = Shares { tokens: 1, scratch_floats: 1, ..Shares::default() };
    // In the ring's first lap, and in its third, whose stamp is the first's.
    for victim in [usize::MAX, 10, 2100] {
        let gpu = Box::new(abandoning(victim).0);
        let mut backend: Box<dyn Backend> =
            gpu.load(&weights.manifest, weights.open(), shares, &mut |_| ()).unwrap();
        backend.reserve(shares).unwrap();
        for _ in 0..4300 {
            backend.write(rows(0, 1), &[1.0]);
            backend.start();
        }
        assert_eq!(backend.read(rows(0, 1), &mut [0.0]).is_ok(), victim == usize::MAX);
    }
}
