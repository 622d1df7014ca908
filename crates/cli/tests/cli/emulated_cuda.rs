//! `--backend auto` and the doctor's report, with a card whose driver is at fault.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::downloads::printed;
use crate::*;

/// One family, with and without the encoding whose kernels the faults strike.
const QUANTIZED: &str = "models/granite/q8_0.gguf";
const FLOATS: &str = "models/granite/f16.gguf";

/// The folder of a driver that is built from `faulty_driver.cpp`.
static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let (own, built) =
        (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let (emulator, folder) = (own.join("../../target/emulator/libcuda.so"), built.join("faulty"));
    fs::create_dir_all(&folder).unwrap();
    let mut compiler = Command::new("g++");
    compiler.args(["-shared", "-fPIC", "-o"]).arg(folder.join("libcuda.so"));
    compiler.arg(format!("-DEMULATOR={emulator:?}"));
    compiler.arg(format!("-DPTX_FOLDER={:?}", own.join("../cuda/ptx")));
    // The calls that it lacks are found in the emulator.
    compiler.arg(own.join("tests/cli/faulty_driver.cpp")).arg("-Wl,--no-as-needed").arg(emulator);
    printed(&mut compiler);
    folder
});

/// A machine with that driver, and with a state folder of its own.
struct Machine {
    folder: TempDir,
    fault: &'static str,
}

struct Start {
    json: Value,
    notes: String,
    /// Those that started the driver: the command, and its trial if that was a child.
    processes: usize,
}

impl Machine {
    fn with(fault: &'static str) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), fault }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = spillway(arguments);
        command.env("LD_LIBRARY_PATH", &*DRIVER).env("FAULT", self.fault);
        // No real GPU takes the card's place.
        command.env("VK_DRIVER_FILES", "none").env("VK_ICD_FILENAMES", "none");
        command.env("STARTS", self.folder.path().join("starts")).env_remove("SPILLWAY_BACKEND");
        command
            .env("SPILLWAY_STATE_DIR", self.folder.path())
            .env("SPILLWAY_HOME", self.folder.path());
        command
    }

    fn start(&self, arguments: &[&str]) -> Start {
        let starts = self.folder.path().join("starts");
        fs::write(&starts, "").unwrap();
        let output = self.command(arguments).arg("--json").output().unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{notes}");
        let processes = fs::read_to_string(starts).unwrap().lines().collect::<HashSet<_>>().len();
        Start { json: serde_json::from_slice(&output.stdout).unwrap(), notes, processes }
    }

    fn answer(&self, model: &str, flags: &[&str]) -> Start {
        let run = ["run", model, "Hi", "--raw", "--temperature", "0", "--max-tokens", "4"];
        self.start(&[&run, flags].concat())
    }

    fn evidence(&self) -> PathBuf {
        self.folder.path().join("backends-v1.json")
    }

    /// The emulator is slow, so its timings are replaced by those of a card.
    fn speed_up_the_card(&self) {
        let mut facts: Vec<Value> =
            serde_json::from_slice(&fs::read(self.evidence()).unwrap()).unwrap();
        for fact in facts.iter_mut().filter(|fact| fact["about"].to_string().contains("CUDA")) {
            if let Some(speeds) = fact.pointer_mut("/finding/timed/1") {
                speeds["weight_bytes_per_second"] = 1e13.into();
                speeds["multiply_adds_per_second"] = 1e14.into();
            }
        }
        fs::write(self.evidence(), Value::from(facts).to_string()).unwrap();
    }
}

impl Start {
    /// That it answered on `backend`, and said so in one line with `reason`.
    fn assert_chose(&self, backend: &str, reason: &str) {
        let Self { json, notes, .. } = self;
        assert_eq!(json["stats"]["backend"], backend, "{notes}");
        assert!(notes.starts_with(&format!("Using the {backend} back end: An emulated card")));
        assert!(notes.contains(reason) && notes.lines().count() == 1, "{notes}");
    }
}

#[test]
#[ignore = "needs the emulated CUDA driver"]
fn with_a_broken_kernel_auto_answers_on_the_cpu_and_says_why() {
    let machine = Machine::with("decoder");
    machine.answer(FLOATS, &[]).assert_chose("cpu", "times as long as the CPU");
    machine.speed_up_the_card();

    let right = machine.answer(QUANTIZED, &["--backend", "cpu"]).json;
    // The first tests the new encoding, and the second remembers.
    for processes in [2, 1] {
        let start = machine.answer(QUANTIZED, &[]);
        start.assert_chose("cpu", "failed its self-test in products in Q8_0: relative error");
        assert_eq!((&start.json["tokens"], start.processes), (&right["tokens"], processes));
    }
    // Asked for by name, it is used, and the fault shows.
    let mut forced = machine.command(&["score", QUANTIZED, "--backend", "cuda"]);
    let forced = forced.args(["--tokens-file", "models/granite/hf.tokens.json"]).output().unwrap();
    assert!(String::from_utf8_lossy(&forced.stderr).contains("not finite"), "{forced:?}");

    // The other model does not need that kernel, and every command knows so without a trial.
    let bench = ["bench", FLOATS, "--prompt-tokens", "1", "--decode-tokens", "1"];
    for start in
        [machine.answer(FLOATS, &[]), machine.start(&bench), machine.start(&["plan", FLOATS])]
    {
        assert_eq!(start.json.get("stats").unwrap_or(&start.json)["backend"], "cuda");
        assert!(start.processes == 1 && !start.notes.contains("back end"), "{}", start.notes);
    }

    let machine = Machine { fault: "full", ..machine };
    machine.answer(FLOATS, &[]).assert_chose("cpu", "could not load the model: the card is out of");
}

#[test]
#[ignore = "needs the emulated CUDA driver"]
fn a_driver_that_crashes_is_passed_over_whatever_the_state_of_the_file() {
    let machine = Machine::with("crash");
    let processes = |flags: &[&str]| {
        let start = machine.answer(QUANTIZED, flags);
        start.assert_chose("cpu", "failed its self-test: it crashed (signal: 9");
        start.processes
    };
    assert!(processes(&["--no-state"]) == 2 && !machine.evidence().exists());
    fs::write(machine.evidence(), "[{\"about\": ").unwrap();
    assert_eq!([processes(&[]), processes(&[])], [2, 1]);
    fs::remove_file(machine.evidence()).and_then(|()| fs::create_dir(machine.evidence())).unwrap();
    assert_eq!(processes(&[]), 2);
}

#[test]
#[ignore = "needs the emulated CUDA driver"]
fn the_smallest_budget_has_no_room_for_a_second_driver_and_still_finds_the_fault() {
    let machine = Machine::with("decoder");
    let plan = machine.start(&["plan", QUANTIZED, "--backend", "cuda"]).json;
    let budget = format!("{}B", plan["minimum_memory_bytes"]);
    let start = machine.start(&["plan", QUANTIZED, "--memory", &budget]);
    assert!(start.json["choice"].to_string().contains("products in Q8_0"), "{}", start.json);
    assert_eq!((&start.json["backend"], start.processes), (&"cpu".into(), 1));
}

#[test]
#[ignore = "needs the emulated CUDA driver"]
fn a_crash_is_a_line_of_the_report() {
    let machine = Machine::with("crash");
    let report =
        printed(&mut machine.command(&["doctor", "--report", "--self-test", "other_kinds"]));
    let (card, processor) = report.split_once("\ncpu ").expect(&report);
    assert!(card.contains("libcuda.so") && card.contains("pieces: it crashed"), "{report}");
    assert!(
        card.contains("multiply-adds") && processor.contains("1 of 1 checks passed"),
        "{report}"
    );
}
