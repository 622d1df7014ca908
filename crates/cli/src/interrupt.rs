//! Ctrl-C asks for a clean stop. A second one, or one while nothing listens, ends the program.

use std::ffi::c_int;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::platform;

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

    pub fn flow(&self) -> ControlFlow<()> {
        if IS_FATAL.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        IS_FATAL.store(true, Ordering::Relaxed);
    }
}

/// What ends a server: Ctrl-C, a service manager's request, `stop`, or the loss of its terminal.
pub struct Shutdown {
    interrupt: Interrupt,
    /// A closing terminal signals more than once, so this never makes the next signal fatal.
    is_asked: Arc<AtomicBool>,
}

impl Shutdown {
    /// Setting `is_asked` ends it too.
    pub fn listen(is_asked: Arc<AtomicBool>) -> Self {
        let shutdown = Self { interrupt: Interrupt::listen(), is_asked };
        catch(SIGTERM);
        platform::on_hang_up(shutdown.is_asked.clone());
        shutdown
    }

    pub fn wait(&self) {
        while self.interrupt.flow().is_continue() && !self.is_asked.load(Ordering::Relaxed) {
            std::thread::sleep(GLANCE);
        }
    }
}

/// Ctrl-C stopped a command before its result was whole. The user knows, and a script must too.
#[derive(Debug)]
pub struct Interrupted;

impl Interrupted {
    pub const STATUS: u8 = (SIGNALLED_STATUS + SIGINT) as u8;
}

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}
