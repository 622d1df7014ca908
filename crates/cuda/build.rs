//! Makes Cargo notice a new file in the folder that the library embeds.

fn main() {
    println!("cargo::rerun-if-changed=ptx");
}
