//! Published models as sparse files, with the real names, types and shapes of their tensors.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::{TempDir, tempdir};

use crate::writers::{Gguf, Safetensors};

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub kind: String,
    pub sizes: Vec<u64>,
    pub bytes: u64,
}

/// A model's folder among the published configurations.
#[derive(Clone, Copy)]
pub struct Published(pub &'static str);

pub const QWEN35: Published = Published("qwen3.6-35b-a3b");
pub const FLASH_NEXT: Published = Published("qwen3.8-flash-next");
pub const GEMMA4: Published = Published("gemma-4-26b-a4b");

impl Published {
    pub fn path(self, file: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/models").join(self.0).join(file)
    }

    pub fn listed(self, form: &str) -> Vec<Tensor> {
        let path = self.path(&format!("tensors.{form}.RECONSTRUCTED.tsv"));
        let text = fs::read_to_string(&path)
            .unwrap_or_else(|cause| panic!("this test needs {}: {cause}", path.display()));
        let tensor = |line: &str| {
            let fields: Vec<_> = line.split('\t').collect();
            let sizes = fields[2].split(',').map(|size| size.parse().unwrap()).collect();
            let bytes = fields[3].parse().unwrap();
            Tensor { name: fields[0].into(), kind: fields[1].into(), sizes, bytes }
        };
        text.lines().filter(|line| !line.starts_with('#')).map(tensor).collect()
    }

    /// Neighbours go to different shards, which parts each MLX matrix from its scales.
    pub fn write_folder(self, tensors: &[Tensor], config: &str) -> TempDir {
        let folder = tempdir().unwrap();
        fs::copy(self.path(config), folder.path().join("config.json")).unwrap();
        for shard in 0..4 {
            let add =
                |file: Safetensors, t: &Tensor| file.tensor(&t.name, &t.kind, &t.sizes, t.bytes);
            let file = tensors.iter().skip(shard).step_by(4).fold(Safetensors::default(), add);
            file.write(
                &folder.path().join(format!("model-0000{}-of-00004.safetensors", shard + 1)),
            );
        }
        folder
    }
}

pub fn gguf_header(architecture: &str, counts: &[(&str, u32)]) -> Gguf {
    let gguf = Gguf::default().string("general.architecture", architecture);
    counts
        .iter()
        .fold(gguf, |gguf, (key, count)| gguf.integer(&format!("{architecture}.{key}"), *count))
}

pub fn write_gguf(header: Gguf, tensors: &[Tensor]) -> TempDir {
    let add = |gguf: Gguf, tensor: &Tensor| {
        gguf.tensor(
            &tensor.name,
            crate::writers::gguf_id(&tensor.kind),
            &tensor.sizes,
            tensor.bytes,
        )
    };
    let folder = tempdir().unwrap();
    tensors.iter().fold(header, add).write(&folder.path().join("model.gguf"));
    folder
}
