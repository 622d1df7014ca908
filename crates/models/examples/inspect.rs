//! Prints what a model's files hold, without reading any weights.
//!
//! `cargo run -p spillway-models --example inspect -- MODEL`

use std::path::Path;
use std::process::ExitCode;

use spillway_formats::{Catalog, Matrix};
use spillway_models::{Error, Model};

fn inspect(path: &Path) -> Result<(), Error> {
    let catalog = Catalog::open(path)?;
    let model = Model::new(&catalog)?;
    let manifest = model.manifest();
    let dense_bytes: usize = manifest.matrices.iter().map(Matrix::bytes).sum();
    let experts = manifest.mixtures.iter().flat_map(|mixture| &mixture.experts);
    let expert_bytes: usize =
        experts.flat_map(|expert| expert.parts()).map(|part| part.bytes).sum();
    println!("family      {}", model.family());
    println!("files       {}", catalog.files().len());
    println!("layers      {}", model.layers());
    println!("vocabulary  {}", model.vocabulary_size());
    println!("context     {}", model.maximum_context());
    println!("dense       {dense_bytes} bytes");
    println!("experts     {expert_bytes} bytes");
    Ok(())
}

fn main() -> ExitCode {
    let Some(path) = std::env::args_os().nth(1) else {
        eprintln!("usage: inspect MODEL");
        return ExitCode::from(2);
    };
    match inspect(Path::new(&path)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
