//! A safetensors header, and after a line break the folder's configuration.

#![no_main]

use spillway_formats::Catalog;
use spillway_fuzz::{check, write};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut lines = bytes.splitn(2, |&byte| byte == b'\n');
    let header = lines.next().unwrap_or_default();
    write("config.json", lines.next().unwrap_or(b"{}"), 0);
    // Nearly any change to a header changes its length, so that is filled in where it is missing.
    let length = (header.len() as u64).to_le_bytes();
    let file = [if header.starts_with(b"{") { &length[..] } else { &[] }, header].concat();
    check(Catalog::open(&write("model.safetensors", &file, 1 << 16)));
});
