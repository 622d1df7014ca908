//! Tells the tests which instruction sets this machine lacks, so that they are counted as ignored.
//! The library itself chooses at run time.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!(
        r#"cargo::rustc-check-cfg=cfg(lacks, values("avx2", "avxvnni", "avx512", "neon", "i8mm"))"#
    );
    // The tests of another target run elsewhere, or in an emulator.
    if std::env::var("HOST") == std::env::var("TARGET") {
        for (set, _) in instruction_sets().into_iter().filter(|&(_, is_present)| !is_present) {
            println!("cargo::rustc-cfg=lacks=\"{set}\"");
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn instruction_sets() -> Vec<(&'static str, bool)> {
    use std::arch::is_x86_feature_detected as has;
    let avx2 = has!("avx2") && has!("fma") && has!("f16c");
    let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
    vec![
        ("avx2", avx2),
        ("avxvnni", avx2 && has!("avxvnni")),
        ("avx512", avx2 && avx512 && has!("avx512vnni")),
    ]
}

#[cfg(target_arch = "aarch64")]
fn instruction_sets() -> Vec<(&'static str, bool)> {
    use std::arch::is_aarch64_feature_detected as has;
    vec![("neon", has!("dotprod")), ("i8mm", has!("dotprod") && has!("i8mm"))]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn instruction_sets() -> Vec<(&'static str, bool)> {
    Vec::new()
}
