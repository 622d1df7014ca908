//! A checkpoint's file name, and after a line break its contents.

#![no_main]

use std::fs::{self, File};
use std::io;
use std::path::Path;

use record::{Label, Record, file_bytes};
use spillway_fuzz::write;

// The engine keeps this module to itself.
#[allow(dead_code)]
#[path = "../../crates/engine/src/archive/record.rs"]
mod record;

fn read(path: &Path, label: &Label, body_bytes: usize) -> io::Result<Vec<u8>> {
    let (file, mut body) = (File::open(path)?, vec![0; body_bytes]);
    let mut record = Record::open(&file, label, body_bytes)?;
    record.read(&mut body)?;
    record.verify().map(|()| body)
}

fn save(label: &Label, body: &[u8]) -> Vec<u8> {
    let path = write("saved", &[], 0);
    let file = File::create(&path).unwrap();
    let mut record = Record::create(&file, label).unwrap();
    record.write(body).unwrap();
    record.seal().unwrap();
    fs::read(path).unwrap()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut lines = bytes.splitn(2, |&byte| byte == b'\n');
    let name = String::from_utf8_lossy(lines.next().unwrap_or_default());
    let Some(label) = Label::parse(&name) else { return };
    let contents = lines.next().unwrap_or_default();

    // A file is accepted only if it is the very one that saving its body gives.
    let body_bytes = contents.len().saturating_sub(file_bytes(0) as usize);
    if let Ok(body) = read(&write("given", contents, 0), &label, body_bytes) {
        assert_eq!(save(&label, &body), contents);
    }

    // No fuzzer finds a checksum, so the contents also serve as a body, and as the damage to it.
    let sound = save(&label, contents);
    let mut damaged = sound.clone();
    for &[place, bits] in contents.as_chunks().0 {
        damaged[usize::from(place) * sound.len() / 256] ^= bits;
    }
    let body = read(&write("damaged", &damaged, 0), &label, contents.len()).ok();
    assert_eq!(body.as_deref(), (damaged == sound).then_some(contents));
});
