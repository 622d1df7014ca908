//! Writes `kernels::bindings`: a module for each shader file, with the Rust for its `Arguments`
//! and for the constants that it declares with their type.

use std::path::Path;
use std::{env, fs};

fn main() -> std::io::Result<()> {
    // The library embeds `blocks` in this folder, in which Cargo would not notice a new file.
    println!("cargo::rerun-if-changed=src/kernels");
    let mut rust = String::new();
    for entry in fs::read_dir("src/kernels")? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".wgsl"));
        let Some(name) = name else { continue };
        let source = fs::read_to_string(&path)?;
        let constants: String = source.lines().filter_map(constant).collect();
        let arguments = arguments(&source).unwrap_or_default();
        rust += &format!("pub mod {name} {{\nuse super::*;\n{constants}{arguments}}}\n");
    }
    let out = env::var_os("OUT_DIR").expect("Cargo sets it");
    fs::write(Path::new(&out).join("bindings.rs"), rust)
}

/// From a line like `const TILE: u32 = THREADS / 4u;`.
fn constant(line: &str) -> Option<String> {
    let (name, value) = line.strip_prefix("const ")?.split_once(": u32 = ")?;
    Some(format!("pub const {name}: usize = {}\n", value.replace('u', "")))
}

fn arguments(source: &str) -> Option<String> {
    let lines = source.lines().skip_while(|&line| line != "struct Arguments {").skip(1);
    let lines = lines.take_while(|&line| line != "}").map(str::trim);
    let (mut fields, mut words) = (String::new(), 0);
    for line in lines.filter(|line| !line.starts_with("//")) {
        let (name, kind) = line.split_once(": ").expect("a field and its type");
        let (kind, size) = match kind {
            "u32," | "f32," => (kind, 1),
            "vec4<u32>," if words % 4 == 0 => ("[u32; 4],", 4),
            _ => panic!("`{line}` is no u32, f32 or aligned vec4<u32>"),
        };
        (fields, words) = (format!("{fields}pub {name}: {kind}\n"), words + size);
    }
    let plain = "#[derive(Clone, Copy, Default, Pod, Zeroable)] #[repr(C)]";
    (words > 0).then(|| format!("{plain}\npub struct Arguments {{\n{fields}}}\n"))
}
