//! A service whose GPU fails. These tests have a process of their own, since a CUDA context that is
//! lost is lost to all of it.

#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "../engine/conversation.rs"]
mod conversation;
#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "../engine/fixtures.rs"]
mod fixtures;
mod rounds;
mod saboteur;

#[cfg(feature = "gpu")]
mod gpu {
    use std::sync::Arc;

    use spillway_engine::{Backend, Plan};
    use spillway_gpu::{Fate, Gpu};

    use crate::rounds::{self, Rig};
    use crate::saboteur::{Harm, Saboteur};

    fn rig(name: &str, variant: fn(Gpu) -> Gpu) -> Rig {
        let watch = |plan: Plan, saboteur: Arc<Saboteur>| {
            let find = move || {
                let saboteur = saboteur.clone();
                if saboteur.is_gone() {
                    return Err(spillway_ops::Error::Device("no GPU was found.".into()).into());
                }
                Ok(Box::new(variant(Gpu::find(true)?).with_watcher(move |submission| {
                    let count = submission.runs;
                    match saboteur.strike(submission.uploads) {
                        None => Fate::Run,
                        Some(Harm::Part(number)) => {
                            Fate::Abandon(number % count..number % count + 1)
                        }
                        Some(Harm::Whole) => Fate::Abandon(0..count),
                        Some(Harm::Device) => Fate::LoseDevice,
                    }
                })) as _)
            };
            plan.with_devices(Box::new(find)).unwrap()
        };
        Rig::new(Backend::Gpu, name, watch)
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn a_failure_fails_its_request_saves_nothing_and_leaves_the_next_right() {
        rounds::fail_at_every_stage(
            rig(rounds::DRAFTING, |gpu: Gpu| gpu.like(|it| it.imports = false)),
            1,
            1,
        );
        rounds::fail_at_every_stage(rig(crate::fixtures::PLAIN, |gpu| gpu), 2, 2);
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn a_device_that_is_gone_is_an_error_until_it_is_back() {
        rounds::lose_the_device(rig(crate::fixtures::PLAIN, |gpu| gpu));
    }
}

#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod emulated_cuda {
    use std::ffi::c_int;
    use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

    use spillway_engine::Backend;

    use crate::rounds::{self, Rig};
    use crate::saboteur::{Harm, Saboteur};

    static SABOTEUR: Mutex<Option<Arc<Saboteur>>> = Mutex::new(None);

    /// From the emulator's `Work` to its `Fate`.
    extern "C" fn decide(work: c_int) -> c_int {
        const CONTEXT: c_int = 0;
        const COPY: c_int = 2;
        let Some(saboteur) = SABOTEUR.lock().unwrap().clone() else { return 0 };
        if work == CONTEXT {
            return saboteur.is_gone().into();
        }
        match saboteur.strike(work == COPY) {
            None => 0,
            Some(Harm::Part(_)) => 1,
            Some(Harm::Whole | Harm::Device) => 2,
        }
    }

    /// One test at a time has the driver.
    fn watch_driver() -> MutexGuard<'static, ()> {
        static TURN: Mutex<()> = Mutex::new(());
        const NEED: &str = "this test needs the emulated CUDA driver";
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        SABOTEUR.lock().unwrap().take();
        // SAFETY: this is the signature in `driver.cpp`, and that library is never unloaded.
        unsafe {
            let driver = libloading::Library::new("libcuda.so").expect(NEED);
            let watch = driver
                .get::<extern "C" fn(extern "C" fn(c_int) -> c_int) -> c_int>("emulator_watch");
            watch.expect(NEED)(decide);
        }
        turn
    }

    fn rig(name: &str) -> Rig {
        Rig::new(Backend::Cuda, name, |plan, saboteur| {
            *SABOTEUR.lock().unwrap() = Some(saboteur);
            plan
        })
    }

    #[test]
    #[ignore = "needs the emulated CUDA driver"]
    fn a_failure_fails_its_request_saves_nothing_and_leaves_the_next_right() {
        let _turn = watch_driver();
        rounds::fail_at_every_stage(rig(rounds::DRAFTING), 3, 1);
        rounds::fail_at_every_stage(rig(crate::fixtures::PLAIN), 4, 2);
    }

    #[test]
    #[ignore = "needs the emulated CUDA driver"]
    fn a_device_that_is_gone_is_an_error_until_it_is_back() {
        let _turn = watch_driver();
        rounds::lose_the_device(rig(crate::fixtures::PLAIN));
    }
}
