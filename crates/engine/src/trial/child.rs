//! A job in a child process, which is this same program. It reads one line of JSON and writes one.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tempfile::TempDir;

use super::task::{Fault, Findings, Job};

/// Makes the program run a job. The number is the version of [`Job`], which may differ after an
/// upgrade has replaced the program's file.
const ARGUMENT: &str = "--spillway-trial-1";
/// What a program exits with when it does not know its argument, and a child on a garbled job.
const MISUNDERSTOOD: i32 = 2;
/// Of the folder for a child's temporary files, which it cannot remove if it crashes.
pub const FOLDER_PREFIX: &str = "spillway-trial-";

/// A driver may print too, but not without end.
const MOST_OUTPUT_BYTES: u64 = 1 << 20;
/// The wait for a child to end, by itself and after its kill. One that is stuck in a driver outlives both.
const LONGEST_END: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_millis(2);

static PROGRAM: OnceLock<Option<PathBuf>> = OnceLock::new();

/// In a child, does its job and exits. Otherwise lets later trials run in one.
pub fn enter() {
    if env::args_os().nth(1).is_some_and(|first| first == ARGUMENT) {
        serve();
    }
    // On Linux this name outlives the file.
    let own = cfg!(target_os = "linux").then(|| PathBuf::from("/proc/self/exe"));
    PROGRAM.get_or_init(|| own.filter(|path| path.exists()).or(env::current_exe().ok()));
}

/// None unless the program has called [`enter`].
pub fn program() -> Option<Command> {
    let mut command = Command::new(PROGRAM.get()?.as_ref()?);
    command.arg(ARGUMENT);
    Some(command)
}

fn serve() -> ! {
    let line = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    let Ok(job) = serde_json::from_str::<Job>(&line) else { process::exit(MISUNDERSTOOD) };
    // The input ends with the parent, who would have cleared up.
    let _ = thread::Builder::new().spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let folder = env::temp_dir();
        if folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(FOLDER_PREFIX))
        {
            let _ = fs::remove_dir_all(folder);
        }
        process::exit(1)
    });
    let answer = serde_json::to_string(&job.run()).unwrap_or_default();
    process::exit(i32::from(writeln!(io::stdout(), "\n{answer}").is_err()))
}

pub fn run(
    mut program: Command,
    job: &Job,
    folder: Option<&TempDir>,
    patience: Duration,
) -> Result<Findings, Fault> {
    let line = serde_json::to_string(job).map_err(Fault::untried)? + "\n";
    program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    program.env("RUST_BACKTRACE", "0");
    if let Some(folder) = folder {
        program.envs([("TMPDIR", folder.path()), ("TMP", folder.path())]);
    }
    // In a group of its own it does not hear the terminal's Ctrl-C, which would look like a crash.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut program, 0);
    #[cfg(windows)]
    {
        const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
        std::os::windows::process::CommandExt::creation_flags(
            &mut program,
            CREATE_NEW_PROCESS_GROUP,
        );
    }
    let mut child = program.spawn().map_err(Fault::untried)?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
    let (sender, answers) = mpsc::channel();
    let exchange = thread::Builder::new().spawn(move || {
        let _ = input.write_all(line.as_bytes());
        let lines = BufReader::new(output.take(MOST_OUTPUT_BYTES)).split(b'\n');
        let mut answers = lines.map_while(Result::ok).flat_map(|it| serde_json::from_slice(&it));
        let _ = sender.send(answers.next());
        // It is closed once the thread is joined, or else given up.
        input
    });
    let outcome = match (&exchange, answers.recv_timeout(patience)) {
        (Err(cause), _) => Err(Fault::untried(cause)),
        (_, Ok(Some(answer))) => {
            // A driver may still be saving the kernels that it compiled.
            end_of(&mut child);
            answer
        }
        (_, Err(RecvTimeoutError::Timeout)) => Err(Fault::Hung { seconds: patience.as_secs() }),
        _ => Err(match end_of(&mut child) {
            Some(status) if status.code() == Some(MISUNDERSTOOD) => {
                Fault::untried("the program's file has been replaced")
            }
            Some(status) => Fault::Broken(format!("it crashed ({status})")),
            None => Fault::Broken("it stopped answering".into()),
        }),
    };
    // Its memory, also on a card, must be free before the model loads.
    let _ = child.kill();
    end_of(&mut child);
    outcome
}

fn end_of(child: &mut Child) -> Option<ExitStatus> {
    let start = Instant::now();
    while start.elapsed() < LONGEST_END {
        if let Some(status) = child.try_wait().ok()? {
            return Some(status);
        }
        thread::sleep(GLANCE);
    }
    None
}

#[cfg(unix)]
#[cfg(test)]
mod tests {
    use super::*;
    use crate::trial::Task;
    use crate::{Backend, Options};

    fn outcome(script: &str, patience_seconds: u64) -> Result<Findings, Fault> {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]);
        let job = Job::new(Backend::Cpu, &Options::default(), Task::Describe);
        run(shell, &job, None, Duration::from_secs(patience_seconds))
    }

    #[test]
    fn an_answer_counts_among_a_drivers_noise_and_whatever_comes_after_it() {
        let script = r#"read job; printf 'noise\n\377\n{"Ok":{"facts":[]}}\n'; exec sleep 600"#;
        assert_eq!(outcome(script, 600), Ok(Findings::default()));
    }

    #[test]
    fn a_hang_a_crash_and_another_program_are_told_apart() {
        assert_eq!(outcome("exec sleep 600", 0), Err(Fault::Hung { seconds: 0 }));
        let crash = outcome("kill -9 $$", 600).unwrap_err();
        assert!(matches!(&crash, Fault::Broken(cause) if cause.contains("SIGKILL")), "{crash}");
        assert!(matches!(outcome("exit 2", 600), Err(Fault::Untried(_))));
    }
}
