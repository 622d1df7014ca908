use std::fs;

use spillway_formats::{Catalog, ErrorKind, read_text};
use tempfile::tempdir;

use crate::{assert_error, assert_refused};

const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";

#[test]
fn what_a_failed_download_leaves_is_named() {
    let cases = [
        ("", "is empty"),
        (POINTER, "git lfs pull"),
        ("\n <!DOCTYPE HTML><title>404</title>", "HTML page"),
        ("\u{feff}<html>", "HTML page"),
        ("Entry not found", "is not a"),
    ];
    for name in ["model.gguf", "model.safetensors"] {
        let folder = tempdir().unwrap();
        fs::write(folder.path().join("config.json"), "{}").unwrap();
        for (content, cause) in cases {
            fs::write(folder.path().join(name), content).unwrap();
            assert_refused(folder.path(), &[name, cause]);
        }
    }
}

#[test]
fn a_folder_without_usable_weights_says_what_it_has() {
    let folder = tempdir().unwrap();
    assert_refused(&folder.path().join("absent"), &["absent", "no such file"]);
    assert_refused(folder.path(), &["holds no model.safetensors"]);
    assert_eq!(Catalog::open(folder.path()).unwrap_err().kind(), ErrorKind::Missing);
    fs::write(folder.path().join("pytorch_model.bin"), "").unwrap();
    assert_refused(folder.path(), &["pickle", "pytorch_model.bin", "safetensors or GGUF"]);
}

#[cfg(unix)]
#[test]
fn a_fifo_is_refused_without_waiting_for_a_writer() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    assert_refused(&path, &["not a regular file"]);
    assert_error(read_text(&path, 100), &["not a regular file"]);
}

#[test]
fn text_is_bounded_checked_and_rid_of_its_byte_order_mark() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("text");
    fs::write(&path, "\u{feff}é").unwrap();
    assert_eq!(read_text(&path, 5).unwrap(), "é");
    assert_error(read_text(&path, 4), &["5 bytes", "limit of 4"]);
    fs::write(&path, b"\xFF").unwrap();
    assert_error(read_text(&path, 5), &["not UTF-8"]);
    fs::write(&path, POINTER).unwrap();
    assert_error(read_text(&path, 1000), &["Git LFS"]);
}
