use std::fs;
use std::sync::mpsc;

use spillway_hub::{Error, Progress};

use crate::mock::{Fault, Mock, content};

const FILE: &str = "m.gguf";

/// A hub whose file was downloaded up to byte 500.
fn interrupted(next: Fault) -> Mock {
    let mock = Mock::new(&[FILE]);
    mock.state().fault = Fault::StopsAt(500);
    assert!(matches!(mock.resolve("owner/name"), Err(Error::Network { .. })));
    mock.downloads();
    mock.state().fault = next;
    mock
}

/// Downloads the file, checks it, and returns the offset of each request.
fn complete(mock: &Mock) -> Vec<Option<usize>> {
    let path = mock.resolve("owner/name").unwrap();
    assert!(fs::read(path).unwrap() == mock.state().files[0].1);
    assert!(parts(mock).is_empty());
    mock.downloads().iter().map(|request| request.offset).collect()
}

fn parts(mock: &Mock) -> Vec<std::path::PathBuf> {
    let state = fs::read_dir(mock.home.path().join("models/v1/owner/name/.spillway")).unwrap();
    let paths = state.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "part")).collect()
}

#[test]
fn a_download_resumes_whatever_the_server_makes_of_the_range() {
    let cases = [
        (Fault::None, vec![Some(500)]),
        (Fault::IgnoresRange, vec![Some(500)]),
        (Fault::RefusesRange, vec![Some(500), None]),
        (Fault::WrongRange, vec![Some(500), None]),
        (Fault::DropsAfter(4000), vec![Some(500), Some(4500), Some(8500)]),
    ];
    std::thread::scope(|scope| {
        for (fault, offsets) in cases {
            scope.spawn(move || assert_eq!(complete(&interrupted(fault)), offsets));
        }
    });
}

#[test]
fn a_part_of_an_older_version_is_not_continued() {
    let mock = interrupted(Fault::None);
    mock.state().files[0].1.reverse();
    assert_eq!(complete(&mock), [None]);
}

#[test]
fn a_damaged_part_is_downloaded_again() {
    let mock = interrupted(Fault::None);
    fs::write(&parts(&mock)[0], [0; 500]).unwrap();
    assert_eq!(complete(&mock), [Some(500), None]);
}

#[test]
fn an_error_page_does_not_cost_the_part() {
    let mock = interrupted(Fault::ErrorPage);
    assert!(matches!(mock.resolve("owner/name"), Err(Error::Mismatch(_))));
    mock.state().fault = Fault::None;
    assert_eq!(complete(&mock), [Some(500); 2]);
}

#[test]
fn a_wrong_checksum_leaves_no_file() {
    let mock = Mock::new(&[FILE]);
    mock.state().fault = Fault::Corrupts;
    assert!(matches!(mock.resolve("owner/name"), Err(Error::Mismatch(_))));
    assert!(parts(&mock).is_empty());
    assert!(!mock.home.path().join("models/v1/owner/name").join(FILE).exists());
}

#[cfg(unix)]
#[test]
fn a_model_larger_than_the_disk_is_refused_before_it_starts() {
    let mock = Mock::new(&["config.json", "model.safetensors"]);
    mock.state().fault = Fault::ClaimsSize(u64::MAX);
    assert!(matches!(mock.resolve("owner/name"), Err(Error::NoSpace { .. })));
    assert!(mock.downloads().is_empty());
}

#[test]
fn the_token_does_not_follow_a_redirect_to_another_server() {
    let (mock, storage) = (Mock::new(&[FILE]), Mock::new(&[FILE]));
    mock.state().fault = Fault::RedirectsTo(storage.hub.endpoint.clone());
    assert_eq!(fs::read(mock.resolve("owner/name").unwrap()).unwrap(), content(FILE));
    assert!(mock.state().requests.iter().all(|request| request.has_token));
    assert!(matches!(&storage.downloads()[..], [request] if !request.has_token));
}

#[test]
fn a_redirect_loop_ends() {
    let mock = Mock::new(&[FILE]);
    mock.state().fault = Fault::RedirectsTo(String::new());
    assert!(matches!(mock.resolve("owner/name"), Err(Error::BadAnswer(_))));
}

#[test]
fn a_second_download_waits_for_the_first_and_uses_its_files() {
    let mock = &Mock::new(&[FILE]);
    let (sender, waiting) = mpsc::channel();
    let mut sender = Some(sender);
    std::thread::scope(|scope| {
        let start_second = |_: Progress| {
            let Some(sender) = sender.take() else { return };
            let report = move |now: Progress| sender.send(now == Progress::Waiting).unwrap();
            scope.spawn(move || mock.hub.resolve("owner/name", report).unwrap());
            assert!(waiting.recv().unwrap());
        };
        mock.hub.resolve("owner/name", start_second).unwrap();
    });
    assert_eq!(mock.downloads().len(), 1);
}
