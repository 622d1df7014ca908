//! Ctrl-C asks for a clean stop. A second one, or one while nothing listens, ends the program.

use std::ffi::c_int;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// A shell reports this plus the signal for a program that one ended.
const SIGNALLED_STATUS: c_int = 128;
const GLANCE: Duration = Duration::from_millis(100);

/// Whether the next signal ends the program.
static IS_FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Without a handler, the signal just ends the program.
fn catch(signal: c_int) {
    let _ =
        flag::register_conditional_shutdown(signal, SIGNALLED_STATUS + signal, IS_FATAL.clone());
    let _ = flag::register(signal, IS_FATAL.clone());
}

/// While this exists, the first Ctrl-C only sets its flag.
pub struct Interrupt(());

impl Interrupt {
    pub fn listen() -> Self {
        static HANDLER: Once = Once::new();
        IS_FATAL.store(false, Ordering::Relaxed);
        HANDLER.call_once(|| catch(SIGINT));
        Self(())
    }

    /// The same, also for a service manager's request to end.
    pub fn listen_for_the_end() -> Self {
        let interrupt = Self::listen();
        catch(SIGTERM);
        interrupt
    }

    pub fn flow(&self) -> ControlFlow<()> {
        if IS_FATAL.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    pub fn wait(self) {
        while self.flow().is_continue() {
            std::thread::sleep(GLANCE);
        }
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        IS_FATAL.store(true, Ordering::Relaxed);
    }
}
