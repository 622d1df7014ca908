//! Ctrl-C stops the answer. A second one, or one between answers, ends the program.

use std::ops::ControlFlow;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

/// What a shell reports for a program that Ctrl-C ended.
const INTERRUPTED_STATUS: i32 = 130;

static LISTENING: AtomicBool = AtomicBool::new(false);

/// While this exists, the first Ctrl-C only sets its flag.
pub struct Interrupt(());

impl Interrupt {
    pub fn listen() -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // Without a handler, Ctrl-C just ends the program.
            let _ = ctrlc::set_handler(|| {
                if !LISTENING.swap(false, Ordering::Relaxed) {
                    std::process::exit(INTERRUPTED_STATUS);
                }
            });
        });
        LISTENING.store(true, Ordering::Relaxed);
        Self(())
    }

    pub fn flow(&self) -> ControlFlow<()> {
        if LISTENING.load(Ordering::Relaxed) {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        LISTENING.store(false, Ordering::Relaxed);
    }
}
