//! What has been found out about back ends, by this process and by earlier ones.
//!
//! `STATE/backends-v1.json` is a list of facts, the oldest first. It is replaced whole, so of two
//! processes that write at once one may lose a fact. Whatever is lost or damaged is found out again.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use spillway_ops::Device;
use spillway_reference::conformance::checks::Check;
use spillway_store::pages;

use crate::probe::Speeds;
use crate::trial::{Fault, Probe, hardware};
use crate::{Backend, Options, device};

const FILE: &str = "backends-v1.json";
/// The oldest facts go to make room. A model adds about a kilobyte.
const MOST_BYTES: usize = 64 << 10;

/// An error or a crash may come from another program's use of the card, so it counts for only so
/// long. So does a hang, which costs more to find again. A wrong result counts for good.
const BROKEN_SECONDS: u64 = 60 * 60;
const HUNG_SECONDS: u64 = 24 * 60 * 60;

/// This process's own findings, which hold even if no file can.
static FOUND_HERE: Mutex<Vec<Fact>> = Mutex::new(Vec::new());

/// What a fact is about. When any of it changes, nothing is known.
pub struct Identity {
    /// The device, its driver and the release.
    timed: String,
    /// The same and the program's file, since builds of one release may differ in their kernels.
    tested: String,
}

impl Identity {
    pub fn of(device: &dyn Device) -> Self {
        let host = match device::backend_of(device) {
            Backend::Cpu => hardware::processor(),
            _ => hardware::system(),
        };
        let (release, driver) = (env!("CARGO_PKG_VERSION"), hardware::driver(device));
        let timed = format!("{release}; {}; {driver}; {host}", device.description());
        let program = env::current_exe().ok().and_then(|path| hardware::stamp(&path));
        Self { tested: format!("{timed}; {}", program.unwrap_or_default()), timed }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Fact {
    about: String,
    finding: Finding,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Finding {
    Passed(Vec<Check>),
    /// It counts against a model that needs all these checks.
    Failed {
        checks: Vec<Check>,
        fault: Fault,
        unix_seconds: u64,
    },
    Timed(Probe, Speeds),
}

pub struct Evidence {
    folder: Option<PathBuf>,
    facts: Vec<Fact>,
}

impl Evidence {
    pub fn read(options: &Options) -> Self {
        let state = options.state.as_ref().map(|state| state.folder.clone());
        let folder = options.evidence_folder.clone().or(state);
        Self { facts: all_facts(folder.as_deref()), folder }
    }

    /// Whether this process has found anything out.
    pub fn has_grown() -> bool {
        !found_here().is_empty()
    }

    /// Those of a model's `checks` that have not passed yet, or the fault that rules the device out.
    pub fn untested(&self, device: &Identity, checks: &[Check]) -> Result<Vec<Check>, Fault> {
        let mut untested = checks.to_vec();
        for finding in self.about(&device.tested) {
            match finding {
                Finding::Passed(passed) => untested.retain(|check| !passed.contains(check)),
                Finding::Failed { checks: failed, fault, unix_seconds }
                    if failed.iter().all(|check| checks.contains(check))
                        && now().abs_diff(*unix_seconds) < lasting_seconds(fault) =>
                {
                    return Err(fault.clone());
                }
                _ => {}
            }
        }
        Ok(untested)
    }

    /// The earliest measurement, so that all who share the file choose alike.
    pub fn speeds(&self, device: &Identity, probe: Probe) -> Option<Speeds> {
        self.about(&device.timed).find_map(|finding| match *finding {
            Finding::Timed(timed, speeds) if timed == probe => {
                let rates = [speeds.weight_bytes_per_second, speeds.multiply_adds_per_second];
                rates.iter().all(|&rate| rate >= 1.0).then_some(speeds)
            }
            _ => None,
        })
    }

    pub fn add_passed(&mut self, device: &Identity, checks: Vec<Check>) {
        if !checks.is_empty() {
            self.add(&device.tested, Finding::Passed(checks));
        }
    }

    /// `checks` are all that the model needs.
    pub fn add_fault(&mut self, device: &Identity, checks: &[Check], fault: &Fault) {
        let checks = match *fault {
            Fault::Untried(_) => return,
            Fault::Wrong(check, _) => vec![check],
            Fault::Broken(_) | Fault::Hung { .. } => checks.to_vec(),
        };
        let (fault, unix_seconds) = (fault.clone(), now());
        self.add(&device.tested, Finding::Failed { checks, fault, unix_seconds });
    }

    pub fn add_speeds(&mut self, device: &Identity, probe: Probe, speeds: Speeds) {
        self.add(&device.timed, Finding::Timed(probe, speeds));
    }

    fn add(&mut self, about: &str, finding: Finding) {
        found_here().push(Fact { about: about.into(), finding });
        // Another process may have written meanwhile.
        self.facts = all_facts(self.folder.as_deref());
        if let Some(folder) = &self.folder {
            let _ = write(folder, &self.facts);
        }
    }

    fn about(&self, identity: &str) -> impl Iterator<Item = &Finding> {
        self.facts.iter().filter(move |fact| fact.about == identity).map(|fact| &fact.finding)
    }
}

fn found_here() -> MutexGuard<'static, Vec<Fact>> {
    FOUND_HERE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

fn lasting_seconds(fault: &Fault) -> u64 {
    match fault {
        Fault::Wrong(..) => u64::MAX,
        Fault::Broken(_) => BROKEN_SECONDS,
        Fault::Hung { .. } => HUNG_SECONDS,
        Fault::Untried(_) => 0,
    }
}

fn all_facts(folder: Option<&Path>) -> Vec<Fact> {
    let (mut facts, own) = (folder.and_then(read).unwrap_or_default(), found_here());
    facts.retain(|fact| !own.contains(fact));
    facts.extend(own.iter().cloned());
    facts
}

fn read(folder: &Path) -> Option<Vec<Fact>> {
    let path = folder.join(FILE);
    // Opening a pipe would wait for its writer.
    fs::metadata(&path).ok().filter(|it| it.is_file() && it.len() <= MOST_BYTES as u64)?;
    let facts: Vec<Value> = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    // A later release's fact may name a check that this one lacks.
    Some(facts.into_iter().flat_map(serde_json::from_value).collect())
}

fn write(folder: &Path, facts: &[Fact]) -> io::Result<()> {
    let (mut lines, mut bytes) = (Vec::new(), "[\n\n]\n".len());
    for fact in facts.iter().rev() {
        let line = serde_json::to_string(fact)?;
        if bytes + line.len() + 2 <= MOST_BYTES {
            bytes += line.len() + 2;
            lines.insert(0, line);
        }
    }
    if bytes as u64 > pages::file_limit_bytes() {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(format!("[\n{}\n]\n", lines.join(",\n")).as_bytes())?;
    file.persist(folder.join(FILE))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: [Check; 1] = [Check::Rows];
    const MORE: [Check; 2] = [Check::Rows, Check::Convolution];

    /// Tests share what the process has found, so each has a device of its own.
    fn identity(name: &str) -> Identity {
        Identity { timed: name.into(), tested: name.into() }
    }

    fn passed(number: usize) -> Fact {
        Fact { about: format!("{number:900}"), finding: Finding::Passed(MORE.into()) }
    }

    #[test]
    fn only_new_checks_and_new_devices_are_tested_and_a_wrong_result_counts_where_it_matters() {
        let (mut evidence, card) = (Evidence::read(&Options::default()), identity("card"));
        evidence.add_passed(&card, PLAIN.into());
        assert_eq!(evidence.untested(&card, &MORE), Ok(vec![Check::Convolution]));
        assert_eq!(evidence.untested(&identity("new driver"), &MORE), Ok(MORE.into()));
        evidence.add_fault(&card, &MORE, &Fault::Untried("no room".into()));
        assert!(evidence.untested(&card, &MORE).is_ok());
        let wrong = Fault::Wrong(Check::Convolution, "wrong".into());
        evidence.add_fault(&card, &MORE, &wrong);
        assert_eq!(evidence.untested(&card, &MORE), Err(wrong));
        assert_eq!(evidence.untested(&card, &PLAIN), Ok(Vec::new()));
    }

    #[test]
    fn all_but_a_wrong_result_is_tried_again_in_time() {
        let counts = |fault: &Fault, hours: u64| {
            let (checks, fault, unix_seconds) = (PLAIN.into(), fault.clone(), now() - hours * 3600);
            let finding = Finding::Failed { checks, fault, unix_seconds };
            let evidence =
                Evidence { folder: None, facts: vec![Fact { about: "a".into(), finding }] };
            evidence.untested(&identity("a"), &PLAIN).is_err()
        };
        for (fault, expected) in [
            (Fault::Broken(String::new()), [true, false, false]),
            (Fault::Hung { seconds: 1 }, [true, true, false]),
            (Fault::Wrong(Check::Rows, String::new()), [true; 3]),
        ] {
            assert_eq!([0, 2, 25].map(|hours| counts(&fault, hours)), expected, "{fault:?}");
        }
    }

    #[test]
    fn the_file_keeps_the_newest_facts_and_is_whole_while_others_write() {
        let (folder, facts) = (tempfile::tempdir().unwrap(), Vec::from_iter((0..100).map(passed)));
        write(folder.path(), &facts).unwrap();
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..5).for_each(|_| _ = write(folder.path(), &facts)));
            }
            // Windows may refuse to open a file that is being replaced.
            for kept in (0..20).filter_map(|_| read(folder.path()).or(cfg!(unix).then(Vec::new))) {
                assert!((50..100).contains(&kept.len()) && facts.ends_with(&kept));
            }
        });
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_damaged_or_unwritable_file_loses_only_what_it_held() {
        let folder = tempfile::tempdir().unwrap();
        let (path, good) = (folder.path().join(FILE), serde_json::to_string(&passed(0)).unwrap());
        for (text, facts) in [
            (String::new(), 0),
            (format!("[{good}"), 0),
            (format!("[{good}]{}", " ".repeat(MOST_BYTES)), 0),
            (format!("[7, {}, {good}]", good.replace("Rows", "Unheard of")), 1),
        ] {
            fs::write(&path, text).unwrap();
            assert_eq!(read(folder.path()).unwrap_or_default().len(), facts);
        }
        let options = Options { evidence_folder: Some(path), ..Options::default() };
        Evidence::read(&options).add_passed(&identity("unsaved"), PLAIN.into());
        assert_eq!(Evidence::read(&options).untested(&identity("unsaved"), &PLAIN), Ok(Vec::new()));
    }
}
