//! Updating, verifying, listing and removing, in our folder and beside other tools'.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use sha2::{Digest, Sha256};
use spillway_hub::{Error, Source};

use crate::mock::{Fault, Mock, content, hex};

const QUANTS: [&str; 3] = ["m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"];

fn names(mock: &Mock) -> Vec<String> {
    mock.hub.list().into_iter().map(|model| model.name).collect()
}

fn put(path: PathBuf, bytes: impl AsRef<[u8]>) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

fn spoil(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    bytes[100] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn only_verifying_reads_the_files_and_it_mends_only_the_damaged_one() {
    let mock = Mock::new(&["config.json", "model.safetensors", "tokenizer.json"]);
    mock.resolve("owner/name").unwrap();
    for name in ["model.safetensors", "tokenizer.json"] {
        spoil(&mock.folder().join(name));
        mock.downloads();
        mock.hub.pull("owner/name", false, |step| panic!("{step:?}")).unwrap();
        mock.hub.pull("owner/name", true, |_| {}).unwrap();
        assert!(matches!(&mock.downloads()[..], [request] if request.path.ends_with(name)));
        assert!(fs::read(mock.folder().join(name)).unwrap() == content(name));
    }
}

#[test]
fn an_update_never_mixes_two_versions() {
    let shards = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let mock = Mock::new(&[shards[0], shards[1], "mmproj-F32.gguf"]);
    mock.resolve("owner/name").unwrap();
    mock.state().files.pop();
    mock.state().files.iter_mut().for_each(|(_, bytes)| bytes.reverse());
    mock.state().files[1].1.push(0);
    mock.state().fault = Fault::StopsAt(content(shards[0]).len());
    assert!(mock.hub.pull("owner/name", false, |_| {}).is_err());
    assert!(fs::read(mock.resolve("owner/name").unwrap()).unwrap() == content(shards[0]));

    mock.state().fault = Fault::None;
    mock.hub.pull("owner/name", false, |_| {}).unwrap();
    for (name, bytes) in &mock.state().files {
        assert!(fs::read(mock.folder().join(name)).unwrap() == *bytes);
    }
    assert!(!mock.folder().join("mmproj-F32.gguf").exists());
}

#[test]
fn a_new_projector_leaves_the_other_quantizations_whole() {
    let mock = Mock::new(&QUANTS);
    mock.resolve("owner/name:Q4_0").unwrap();
    mock.state().files[2].1.insert(0, b'2');
    mock.resolve("owner/name:Q8_0").unwrap();
    assert_eq!(Vec::from_iter(mock.hub.list().iter().map(|model| model.is_whole)), [true; 2]);
}

#[test]
fn a_revision_is_found_in_hugging_faces_cache() {
    let (mut mock, root) = (Mock::new(&[]), tempfile::tempdir().unwrap());
    let newest = shelve(Source::HuggingFace, root.path());
    mock.hub.elsewhere.push((Source::HuggingFace, root.path().into()));
    put(root.path().join("models--owner--name/refs/v1"), "abc");
    assert_eq!(mock.resolve("owner/name@v1").unwrap(), newest);
    assert_eq!(fs::read(mock.resolve("owner/name@0old:Q8_0").unwrap()).unwrap(), b"older");
    assert!(mock.hub.find("owner/name@v2").unwrap().is_none());
}

#[test]
fn offline_a_model_is_found_under_any_of_its_names_and_nothing_is_requested() {
    let mut mock = Mock::new(&QUANTS);
    let path = mock.resolve("owner/name").unwrap();
    mock.downloads();
    mock.hub.is_offline = true;
    for name in ["owner/name", "Owner/NAME", "owner/name:q4_0"] {
        assert_eq!(mock.resolve(name).unwrap(), path);
    }
    assert!(matches!(mock.resolve("owner/name:Q8_0"), Err(Error::Offline(_))));
    assert!(mock.state().requests.is_empty());
}

#[test]
fn removing_takes_one_model_and_leaves_what_others_need() {
    let mock = Mock::new(&QUANTS);
    mock.resolve("owner/name:Q4_0").unwrap();
    mock.state().fault = Fault::StopsAt(500);
    mock.resolve("owner/name:Q8_0").unwrap_err();
    assert_eq!(names(&mock), ["owner/name:Q4_0", "owner/name:Q8_0"]);
    assert!(matches!(mock.hub.remove("owner/name"), Err(Error::Several(_))));
    assert!(matches!(mock.hub.remove("owner/name:F16"), Err(Error::NotInstalled(_))));
    assert!(matches!(mock.hub.remove("../.."), Err(Error::NotAName(_))));

    let removed = mock.hub.remove("owner/name:q4_0").unwrap();
    assert_eq!(removed.left, [mock.folder().join(QUANTS[2])]);
    assert_eq!(removed.freed_bytes as usize, content(QUANTS[0]).len());
    assert_eq!(QUANTS.map(|name| mock.folder().join(name).exists()), [false, false, true]);
    let left = mock.hub.list().remove(0);
    assert!(!left.is_whole && left.size_bytes as usize == 500 + content(QUANTS[2]).len());

    let notes = put(mock.folder().join("notes.txt"), "mine");
    assert_eq!(mock.hub.remove("owner/name").unwrap().left, [&*notes]);
    assert!(names(&mock).is_empty() && fs::read_dir(mock.folder()).unwrap().count() == 1);
    fs::remove_file(notes).unwrap();
    mock.resolve("owner/name").unwrap_err();
    mock.hub.remove("owner/name").unwrap();
    assert!(!mock.folder().parent().unwrap().exists());
}

#[test]
fn a_model_that_is_being_downloaded_is_not_removed() {
    let mock = Mock::new(&QUANTS);
    let remove = |_: spillway_hub::Progress| {
        assert!(matches!(mock.hub.remove("owner/name"), Err(Error::InUse(_))));
    };
    assert!(mock.hub.resolve("owner/name", remove).unwrap().exists());
}

/// Lays `owner/name:Q8_0` out as a tool does, and gives the file.
fn shelve(source: Source, root: &Path) -> PathBuf {
    let bytes = content(QUANTS[1]);
    let digest = hex(&Sha256::digest(&bytes));
    match source {
        Source::HuggingFace => {
            let folder = root.join("models--owner--name");
            put(folder.join("snapshots/0old").join(QUANTS[1]), "older");
            put(folder.join("refs/main"), "abc");
            put(folder.join("snapshots/abc").join(QUANTS[1]), bytes)
        }
        Source::LlamaCpp => {
            put(root.join("manifest=owner=name=Q8_0.json"), "{}");
            put(root.join("owner_name_m-Q8_0.gguf"), bytes)
        }
        Source::Ollama => {
            let kind = "application/vnd.ollama.image.model";
            let layer = json!({"mediaType": kind, "digest": format!("sha256:{digest}"), "size": bytes.len()});
            put(
                root.join("manifests/hf.co/owner/name/Q8_0"),
                json!({"layers": [layer]}).to_string(),
            );
            put(root.join(format!("blobs/sha256-{digest}")), bytes)
        }
        _ => put(root.join("owner/name").join(QUANTS[1]), bytes),
    }
}

#[test]
fn another_tools_model_is_used_in_place_and_never_changed() {
    for source in [Source::HuggingFace, Source::LmStudio, Source::LlamaCpp, Source::Ollama] {
        let (mut mock, root) = (Mock::new(&QUANTS), tempfile::tempdir().unwrap());
        let (path, name) = (shelve(source, root.path()), "owner/name:Q8_0");
        mock.hub.elsewhere.push((source, root.path().into()));
        assert_eq!(names(&mock), [name], "{source}");
        let manifest = root.path().join("manifests/hf.co/owner/name/Q8_0");
        let opened = if source == Source::Ollama { &manifest } else { &path };
        assert!([name, "owner/name"].iter().all(|name| mock.resolve(name).unwrap() == *opened));
        assert!(mock.state().requests.is_empty());
        for verifies in [false, true] {
            assert!(mock.hub.pull(name, verifies, |_| {}).unwrap().shown_path() == path);
        }
        assert!(mock.downloads().is_empty());
        assert!(
            matches!(mock.hub.remove(name), Err(Error::NotOurs { tool, .. }) if tool == source)
        );

        spoil(&path);
        let spoiled = fs::read(&path).unwrap();
        // Only a file that is named by its checksum is believed without being read.
        let own = mock.hub.pull(name, source == Source::Ollama, |_| {}).unwrap().path;
        assert!(own.starts_with(mock.folder()) && mock.resolve(name).unwrap() == own);
        mock.hub.remove(name).unwrap();
        assert!(fs::read(&path).unwrap() == spoiled);
    }
}

#[test]
fn what_another_tool_has_only_in_part_is_not_offered() {
    let (mut mock, root) = (Mock::new(&[]), tempfile::tempdir().unwrap());
    mock.hub.elsewhere.push((Source::LmStudio, root.path().into()));
    let add = |name: &str| put(root.path().join("owner/name").join(name), "x");
    for name in ["config.json", "tokenizer.json", "model-00001-of-00002.safetensors"] {
        add(name);
    }
    add("big/m-UD-Q4_K_M-00002-of-00002.gguf");
    assert!(names(&mock).is_empty());
    add("model-00002-of-00002.safetensors");
    add("big/m-UD-Q4_K_M-00001-of-00002.gguf");
    assert_eq!(names(&mock), ["owner/name", "owner/name:UD-Q4_K_M"]);
}
