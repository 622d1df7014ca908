use std::fs;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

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
    mock.downloads().iter().map(|request| request.range.as_ref().map(|range| range.start)).collect()
}

fn parts(mock: &Mock) -> Vec<std::path::PathBuf> {
    let state = fs::read_dir(mock.folder().join(".spillway")).unwrap();
    let paths = state.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "part")).collect()
}

#[test]
fn a_download_resumes_whatever_the_server_makes_of_the_range() {
    let cases = [
        (Fault::None, vec![Some(500)]),
        (Fault::IgnoresRange, vec![Some(500), None]),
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
fn pieces_come_over_several_connections_at_once_and_each_byte_once() {
    let (mut mock, size) = (Mock::new(&[FILE]), content(FILE).len() as u64);
    (mock.hub.pace.connections, mock.hub.pace.piece_bytes) = (4, size.div_ceil(8));
    mock.state().fault = Fault::Gathers(Arc::new(Barrier::new(4)));
    let mut last = (0, 0);
    let path = mock.hub.resolve("owner/name", |progress| {
        if let Progress::Downloading { done_bytes, total_bytes, .. } = progress {
            last = (done_bytes, total_bytes);
        }
    });
    assert!(fs::read(path.unwrap()).unwrap() == content(FILE) && last == (size, size));
    assert_eq!(mock.downloads().len(), 8);
}

#[test]
fn pieces_survive_any_series_of_faults() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..12 {
        let mut mock = Mock::new(&[FILE]);
        mock.hub.pace.piece_bytes = random.u64(1500..6000);
        for _ in 0..2 {
            mock.state().fault = Fault::StopsAt(random.usize(..10_000));
            assert!(matches!(mock.resolve("owner/name"), Err(Error::Network { .. })));
        }
        let kept_bytes = mock.hub.list()[0].size_bytes as usize;
        let faults =
            [Fault::None, Fault::IgnoresRange, Fault::RefusesRange, Fault::DropsAfter(900)];
        let fault = random.choice(faults).unwrap();
        mock.state().fault = fault.clone();
        mock.downloads();
        assert!(fs::read(mock.resolve("owner/name").unwrap()).unwrap() == content(FILE));
        if let Fault::None = fault {
            let asked = mock.downloads().into_iter().map(|request| request.range.unwrap().len());
            assert_eq!(asked.sum::<usize>() + kept_bytes, content(FILE).len());
        }
    }
}

#[test]
fn a_busy_server_is_left_alone_for_as_long_as_it_asks() {
    let mock = Mock::new(&[FILE]);
    mock.state().refusals =
        vec![("/api", 429, "x: y"), ("/owner", 503, "x: y"), ("/owner", 429, "retry-after: 1")];
    let mut pauses = Vec::new();
    let path = mock.hub.resolve("owner/name", |progress| {
        if let Progress::Pausing { time, .. } = progress {
            pauses.push(time);
        }
    });
    assert!(fs::read(path.unwrap()).unwrap() == content(FILE));
    assert!(pauses.len() == 3 && pauses[2] == Duration::from_secs(1), "{pauses:?}");
}

#[test]
fn a_server_that_stays_busy_is_an_error_and_does_not_cost_the_part() {
    let for_a_day = vec![("/owner", 429, "ratelimit: \"resolvers\";r=0;t=86400")];
    for refusals in [vec![("/owner", 429, "x: y"); 8], for_a_day] {
        let mock = interrupted(Fault::None);
        mock.state().refusals = refusals;
        assert!(mock.resolve("owner/name").unwrap_err().to_string().contains("too many requests"));
        assert!(complete(&mock).iter().all(|&offset| offset == Some(500)));
    }
}

#[test]
fn an_expired_link_is_renewed_but_the_hubs_own_refusal_is_final() {
    let storage = Mock::new(&[FILE]);
    storage.state().refusals = vec![("/", 403, "x: y"), ("/", 400, "x: y")];
    let mock = interrupted(Fault::RedirectsTo(storage.hub.endpoint.clone()));
    mock.state().refusals = vec![("/owner", 403, "x: y")];
    assert!(matches!(mock.resolve("owner/name"), Err(Error::Unavailable { status: 403, .. })));
    assert_eq!(complete(&mock), [Some(500); 4]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_named_and_the_download_resumes() {
    let mock = interrupted(Fault::None);
    let (part, aside) = (parts(&mock).remove(0), mock.home.path().join("aside"));
    fs::rename(&part, &aside).unwrap();
    std::os::unix::fs::symlink("/dev/full", &part).unwrap();
    assert!(matches!(mock.resolve("owner/name"), Err(Error::DiskFull(_))));
    fs::rename(aside, part).unwrap();
    mock.downloads();
    assert_eq!(complete(&mock), [Some(500)]);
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
fn wrong_bytes_leave_no_file_be_it_large_or_small() {
    for names in [&[FILE][..], &["config.json", "model.safetensors"]] {
        let mock = Mock::new(names);
        mock.state().fault = Fault::Corrupts;
        assert!(
            matches!(mock.resolve("owner/name"), Err(Error::Mismatch(name)) if name == names[0])
        );
        assert!(parts(&mock).is_empty() && !mock.folder().join(names[0]).exists());
    }
}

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

#[test]
fn a_token_that_has_expired_does_not_block_a_public_model() {
    let mock = Mock::new(&[FILE]);
    mock.state().refuses_token = true;
    assert_eq!(fs::read(mock.resolve("owner/name").unwrap()).unwrap(), content(FILE));
}
