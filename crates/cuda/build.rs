//! Writes `kernels::bindings`: the Rust for what the kernels' source marks `HOST`, and a constant
//! for each kernel of the general module.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    // The library embeds the second folder, in which Cargo would not notice a new file.
    println!("cargo::rerun-if-changed=src/kernels");
    println!("cargo::rerun-if-changed=ptx");
    let paths = fs::read_dir("src/kernels")?.map(|entry| Ok(entry?.path()));
    // Sorted, so that every build numbers the kernels alike.
    let mut paths = paths.collect::<io::Result<BTreeSet<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "cuh"));
    let source = paths.iter().map(fs::read_to_string).collect::<io::Result<String>>()?;
    let declarations: String = source.split("\nHOST ").skip(1).map(declaration).collect();
    let out = env::var_os("OUT_DIR").expect("Cargo sets it");
    fs::write(Path::new(&out).join("bindings.rs"), declarations + &kernels(&source))
}

/// The struct, enum or constants that `source` starts with.
fn declaration(source: &str) -> String {
    const PLAIN: &str = "#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)] #[repr(C)]";
    let mut lines = source.lines().map(str::trim);
    let first = lines.next().unwrap_or_default();
    let words = Vec::from_iter(first.split([' ', ',']).filter(|word| !word.is_empty()));
    match words[..] {
        ["struct", .., name, "{"] => {
            // Methods come after an empty line.
            let members = lines.take_while(|&line| !line.is_empty() && line != "};");
            let fields: String = members.filter(|it| !it.starts_with("//")).map(fields).collect();
            format!("{PLAIN}\npub struct {name} {{\n{fields}}}\n")
        }
        ["enum", name, ":", "u32", "{", ref variants @ .., "};"]
        | ["enum", "class", name, ":", "u32", "{", ref variants @ .., "};"] => {
            let value = |(index, variant)| format!("pub const {variant}: Self = Self({index});\n");
            let values: String = variants.iter().enumerate().map(value).collect();
            format!("{PLAIN}\npub struct {name}(pub u32);\nimpl {name} {{\n{values}}}\n")
        }
        ["constexpr", "int", name, "=", ref value @ ..] => {
            format!("pub const {name}: usize = {}\n", value.join(" "))
        }
        ["constexpr", "float", name, "=", value] => {
            format!("pub const {name}: f32 = {};\n", value.trim_end_matches("f;"))
        }
        _ => panic!("`HOST {first}` is no struct, enum of u32 or single constant"),
    }
}

/// From a line like `const float *x, *y;` or `u64 planes[3];`.
fn fields(line: &str) -> String {
    let line = line.trim_start_matches("const ").trim_start_matches("volatile ");
    let (kind, names) = line.trim_end_matches(';').split_once(' ').expect("a type and names");
    let field = |name: &str| {
        let is_pointer = kind.ends_with('*') || name.starts_with('*');
        let kind = if is_pointer { "Address" } else { &kind.replace("float", "f32") };
        match name.trim_start_matches('*').trim_end_matches(']').split_once('[') {
            Some((name, length)) => format!("pub {name}: [{kind}; {length}],\n"),
            None => format!("pub {}: {kind},\n", name.trim_start_matches('*')),
        }
    };
    names.split(", ").map(field).collect()
}

/// From the lines that start with `KERNEL(name, threads, blocks, Arguments)`.
fn kernels(source: &str) -> String {
    let lines = source.lines().map(|line| line.trim_start_matches("EAGER_"));
    let headings = lines.filter_map(|line| line.strip_prefix("KERNEL(")?.split(')').next());
    let (mut constants, mut list) = (String::new(), String::new());
    for (index, heading) in headings.enumerate() {
        let [name, threads, _, arguments] = Vec::from_iter(heading.split(", "))[..] else {
            panic!("`KERNEL({heading})` does not have four parameters");
        };
        let (constant, value) = (name.to_uppercase(), format!("Self::new({index}, {threads})"));
        constants +=
            &format!("impl Kernel<{arguments}> {{ pub const {constant}: Self = {value}; }}\n");
        list += &format!("({name:?}, size_of::<{arguments}>()),\n");
    }
    format!("{constants}pub const KERNELS: &[(&str, usize)] = &[\n{list}];\n")
}
