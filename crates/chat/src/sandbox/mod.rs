//! Runs templates, and tries grammars, in a child process with limits on its memory and time.
//!
//! Both are untrusted programs, and no check inside their interpreters covers every way to take a
//! gigabyte, overflow the stack or never end. The child is this same program. It lives for one
//! prompt, and answers each line of JSON with one line.

mod child;
mod request;

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

pub use self::child::Allocator;
use self::request::Interpreter;
pub(crate) use self::request::{Rendering, Request};
use crate::Error;

/// Makes the program a sandbox. The number is the version of [`Request`], which may differ after an
/// upgrade has replaced the program's file.
const ARGUMENT: &str = "--spillway-sandbox-1";
/// Between two looks at whether the result is still wanted.
const GLANCE: Duration = Duration::from_millis(10);

static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// In a child, does its work and exits. Otherwise makes every later template and grammar run in a
/// child. `allocator` is the global one.
pub fn enter(allocator: &'static Allocator) {
    if std::env::args_os().nth(1).is_some_and(|first| first == ARGUMENT) {
        child::serve(allocator);
    }
    // On Linux this name outlives the file. On Windows it is one that anybody could create.
    let own = cfg!(target_os = "linux").then(|| PathBuf::from("/proc/self/exe"));
    let own = own.filter(|path| path.exists());
    PROGRAM.get_or_init(|| own.or(std::env::current_exe().ok()).unwrap_or_default());
}

pub(crate) struct Sandbox<'a> {
    place: RefCell<Place>,
    is_cancelled: &'a (dyn Fn() -> bool + Sync),
}

enum Place {
    /// The program has not called [`enter`], so only the interpreters' own limits hold.
    Here(Box<Interpreter>),
    Apart(Child),
}

impl<'a> Sandbox<'a> {
    pub fn start(is_cancelled: &'a (dyn Fn() -> bool + Sync)) -> Result<Self, Error> {
        let place = match PROGRAM.get() {
            None => Place::Here(Box::default()),
            Some(program) => Place::Apart(spawn(program).map_err(broken)?),
        };
        Ok(Self { place: place.into(), is_cancelled })
    }

    /// Once a request has passed a limit, all later ones fail with it.
    pub fn run(&self, request: &Request) -> Result<String, Error> {
        self.check_wanted()?;
        let answer = match &mut *self.place.borrow_mut() {
            Place::Here(interpreter) => {
                let request =
                    serde_json::to_vec(request).and_then(|line| serde_json::from_slice(&line));
                return interpreter.run(request.map_err(broken)?);
            }
            Place::Apart(child) => match self.exchange(child, request) {
                Ok(answer) => answer,
                Err(_) => Err(child::cause_of_end(child.wait().map_err(broken)?, request)),
            },
        };
        self.check_wanted().and(answer)
    }

    pub fn check_wanted(&self) -> Result<(), Error> {
        if (self.is_cancelled)() { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// After an error, the child's pipes are closed, which ends it.
    fn exchange(&self, child: &mut Child, request: &Request) -> io::Result<Result<String, Error>> {
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (mut input, mut output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let (is_cancelled, mut line) = (self.is_cancelled, Vec::new());
        thread::scope(|scope| {
            let (_until_answered, answered) = mpsc::channel::<()>();
            let child = &mut *child;
            thread::Builder::new().spawn_scoped(scope, move || {
                while answered.recv_timeout(GLANCE) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if is_cancelled() {
                        _ = child.kill();
                    }
                }
            })?;
            write_line(&mut input, request)?;
            BufReader::new(&mut output).read_until(b'\n', &mut line)
        })?;
        let answer = serde_json::from_slice(&line)?;
        (child.stdin, child.stdout) = (Some(input), Some(output));
        Ok(answer)
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        if let Place::Apart(child) = self.place.get_mut() {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

fn spawn(program: &PathBuf) -> io::Result<Child> {
    let mut command = Command::new(program);
    command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    // A backtrace would take time and memory, and nobody sees it.
    command.env("RUST_BACKTRACE", "0");
    // In a group of its own, it does not hear the terminal's Ctrl-C.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    #[cfg(windows)]
    {
        const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
        std::os::windows::process::CommandExt::creation_flags(
            &mut command,
            CREATE_NEW_PROCESS_GROUP,
        );
    }
    command.spawn()
}

fn write_line(pipe: impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    let mut pipe = BufWriter::new(pipe);
    serde_json::to_writer(&mut pipe, value)?;
    pipe.write_all(b"\n")?;
    pipe.flush()
}

fn broken(cause: impl ToString) -> Error {
    Error::Sandbox(cause.to_string())
}
