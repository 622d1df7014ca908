//! The published models' tensor lists, in sparse files with the real names, types and shapes.

use std::fs;
use std::path::Path;

use spillway_formats::Catalog;
use tempfile::tempdir;

use crate::writers::{Gguf, Safetensors, gguf_id};

struct Listed<'a> {
    name: &'a str,
    kind: &'a str,
    sizes: Vec<u64>,
    bytes: u64,
}

fn parse(line: &str) -> Listed<'_> {
    let fields: Vec<_> = line.split('\t').collect();
    let sizes = fields[2].split(',').map(|size| size.parse().unwrap()).collect();
    Listed { name: fields[0], kind: fields[1], sizes, bytes: fields[3].parse().unwrap() }
}

/// Every listed byte must be reachable as a matrix or as integers.
fn check(list: &Path, form: &str) {
    let text = fs::read_to_string(list).unwrap();
    let mut tensors: Vec<_> =
        text.lines().filter(|line| !line.starts_with('#')).map(parse).collect();
    let folder = tempdir().unwrap();
    if form.starts_with("gguf") {
        let add = |gguf: Gguf, t: &Listed| gguf.tensor(t.name, gguf_id(t.kind), &t.sizes, t.bytes);
        tensors.iter().fold(Gguf::default(), add).write(&folder.path().join("model.gguf"));
        tensors.iter_mut().for_each(|tensor| tensor.sizes.reverse());
    } else {
        let config = format!("config.{}.json", form.trim_end_matches("-bf16"));
        fs::copy(list.with_file_name(config), folder.path().join("config.json")).unwrap();
        let add = |file: Safetensors, t: &Listed| file.tensor(t.name, t.kind, &t.sizes, t.bytes);
        let file = tensors.iter().fold(Safetensors::default(), add);
        file.write(&folder.path().join("model.safetensors"));
    }
    let catalog = Catalog::open(folder.path()).unwrap();
    let reachable_bytes = |tensor: &Listed| {
        let shape = |columns_per_element| {
            let mut shape: Vec<_> = tensor.sizes.iter().map(|&size| size as usize).collect();
            *shape.last_mut().unwrap() *= columns_per_element;
            shape
        };
        let matrix = |per_element| catalog.matrix(tensor.name, &shape(per_element));
        match tensor.kind {
            _ if [".scales", ".biases"].iter().any(|end| tensor.name.ends_with(end)) => 0,
            "I64" => 8 * catalog.integers(tensor.name, shape(1)[0]).unwrap().len(),
            "U32" => matrix(8).or_else(|_| matrix(4)).unwrap().bytes(),
            _ => matrix(1).unwrap().bytes(),
        }
    };
    let reachable: usize = tensors.iter().map(reachable_bytes).sum();
    assert_eq!(reachable as u64, tensors.iter().map(|t| t.bytes).sum::<u64>(), "{list:?}");
}

#[test]
#[ignore = "needs the published files in ../shared"]
fn every_tensor_of_the_published_models_can_be_read() {
    let models = crate::fixtures().join("../../shared/models");
    let families = fs::read_dir(&models).expect("the published files are in ../shared/models");
    let mut lists = 0;
    for file in families.filter_map(|family| fs::read_dir(family.unwrap().path()).ok()).flatten() {
        let path = file.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if let ["tensors", form, .., "tsv"] = name.split('.').collect::<Vec<_>>()[..] {
            check(&path, form);
            lists += 1;
        }
    }
    assert!(lists > 0);
}
