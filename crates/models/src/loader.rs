//! Finds a model's tensors in the catalogue and lists them in the manifest.

use std::collections::HashSet;

use spillway_formats::{Catalog, Error, Extent, IntegerTable, Matrix, Result, is_calibration};
use spillway_ops::{
    Gathered, Grouped, Loop, Manifest, MatrixId, Mixture, MixtureId, Norm, State, StateId,
    Transform, Vector, VectorId,
};

use crate::blocks::Projection;
use crate::settings::{MAXIMUM_WIDTH, Name, Settings, Synonyms, spelling};
use crate::step::ALIGNMENT_FLOATS;

pub const EMBEDDING: Name = Name("embed_tokens.weight", "token_embd.weight");
/// Where folders keep the decoder: text-only, with a vision tower, as MLX renames that, and Inkling's.
const ROOTS: [&str; 4] = ["model.", "model.language_model.", "language_model.model.", "model.llm."];
const HEADS: [&str; 4] = [
    "lm_head.weight",
    "language_model.lm_head.weight",
    "output.weight",
    "model.llm.unembed.weight",
];
pub const EPSILON: Name = Name("rms_norm_eps", "attention.layer_norm_rms_epsilon");
/// How the names of towers and draft heads start: in a GGUF, and in a folder after the root.
const OTHERS_IN_GGUF: [&str; 5] = ["v.", "a.", "mm.", "mtp.", "model.vision_tower."];
const OTHERS_IN_FOLDER: [&str; 9] = [
    "visual.",
    "vision_tower.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "mtp.",
    "vision.",
    "aligner.",
    "image_",
];
const COLUMN_STEP: usize = 32;

/// Fills a buffer from the model's files, or says why not.
pub type ReadBytes<'a> = &'a dyn Fn(Extent, &mut [u8]) -> Result<(), String>;

/// The lengths of a manifest's lists.
#[derive(Clone, Copy, Debug)]
pub struct Lengths([usize; 4]);

impl Lengths {
    /// The manifest as it was when it had these lengths.
    pub fn cut(self, manifest: &Manifest) -> Manifest {
        let [matrices, vectors, mixtures, states] = self.0;
        Manifest {
            matrices: manifest.matrices[..matrices].to_vec(),
            grouped: manifest.grouped.iter().filter(|it| it.matrix.0 < matrices).copied().collect(),
            vectors: manifest.vectors[..vectors].to_vec(),
            mixtures: manifest.mixtures[..mixtures].to_vec(),
            states: manifest.states[..states].to_vec(),
            looped: manifest.looped.clone(),
        }
    }
}

pub struct Loader<'a> {
    pub catalog: &'a Catalog,
    pub settings: Settings<'a>,
    /// The width of the residual stream.
    pub width: usize,
    /// How this file stores the weights of [`Self::norm`].
    pub norm_transform: Transform,
    pub epsilon: f32,
    /// The most tokens in an image; zero if there will be none.
    pub image_tokens: usize,
    /// Whether [`Self::projection`] finds a bias beside each weight.
    pub has_biases: bool,
    /// Whether the settings may cap the logits.
    pub has_logit_cap: bool,
    /// Whether the settings may give some layers an MLP in place of experts.
    pub has_dense_layers: bool,
    /// Whether the settings say how many of the head's rows are tokens.
    pub has_padded_head: bool,
    pub synonyms: Synonyms,
    /// Constants of the weights' encoding, which are checked when the files are first read.
    pub denominators: Vec<(String, Extent)>,
    root: &'static str,
    /// What names are relative to: the root, or a layer.
    prefix: String,
    manifest: Manifest,
    used: HashSet<&'a str>,
    /// Those of `used` that a family reads as values of its own.
    values: HashSet<&'a str>,
    log_floats: usize,
}

impl<'a> Loader<'a> {
    pub fn new(catalog: &'a Catalog, settings: Settings<'a>) -> Result<Self> {
        let has_embedding = |root: &&str| {
            [EMBEDDING.0, "embed.weight"]
                .iter()
                .any(|name| catalog.contains(&format!("{root}{name}")))
        };
        let root = match settings.gguf() {
            Some(_) => "",
            // DeepSeek's own names have none.
            None if catalog.contains("embed.weight") => "",
            None => ROOTS.into_iter().find(has_embedding).unwrap_or(ROOTS[0]),
        };
        Ok(Self {
            catalog,
            settings,
            width: settings.count(Name("hidden_size", "embedding_length"), 1..=MAXIMUM_WIDTH)?,
            norm_transform: Transform::None,
            epsilon: settings.positive(EPSILON, 1e-6)?,
            has_biases: false,
            has_logit_cap: false,
            has_dense_layers: false,
            has_padded_head: false,
            image_tokens: 0,
            synonyms: &[],
            denominators: Vec::new(),
            root,
            prefix: root.to_owned(),
            manifest: Manifest::default(),
            used: HashSet::new(),
            values: HashSet::new(),
            log_floats: 0,
        })
    }

    pub fn is_gguf(&self) -> bool {
        self.settings.gguf().is_some()
    }

    /// Runs `load` with names relative to one layer.
    pub fn in_layer<T>(&mut self, layer: usize, load: impl FnOnce(&mut Self) -> T) -> T {
        self.within(format!("{}{layer}.", self.layers_prefix()), load)
    }

    /// Runs `load` with names that start with `prefix`.
    pub fn within<T>(&mut self, prefix: String, load: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.prefix, prefix);
        let loaded = load(self);
        self.prefix = outer;
        loaded
    }

    /// The full name of a tensor that belongs to a layer, but that a folder keeps outside it.
    pub fn outside_layers(&self, name: &str) -> String {
        format!("{}{name}", self.root)
    }

    fn layers_prefix(&self) -> String {
        if self.is_gguf() { "blk.".to_owned() } else { format!("{}layers.", self.root) }
    }

    pub fn full_name(&self, name: Name) -> String {
        let name = format!("{}{}", self.prefix, if self.is_gguf() { name.1 } else { name.0 });
        spelling(self.catalog, name, self.synonyms)
    }

    pub fn has(&self, name: Name) -> bool {
        self.catalog.contains(&self.full_name(name))
    }

    /// The first of several spellings that is present, or else the first of all.
    pub fn first_of(&self, names: &[Name]) -> Name {
        *names.iter().find(|&&name| self.has(name)).unwrap_or(&names[0])
    }

    /// The output head's full name, unless the files have none.
    pub fn head_name(&self) -> Option<String> {
        let mut names = HEADS.into_iter().chain(self.root.is_empty().then_some("head.weight"));
        names.find(|name| self.catalog.contains(name)).map(str::to_owned)
    }

    /// A tensor's outermost size. For one that is missing it is one, so that finding it says so.
    pub fn rows_of(&self, full_name: &str) -> usize {
        *self.catalog.shape(full_name).and_then(<[_]>::first).unwrap_or(&1)
    }

    /// Finds small parameters.
    pub fn find_values(&mut self, full_name: &str, shape: &[usize]) -> Result<Matrix> {
        let matrix = self.catalog.matrix(full_name, shape)?;
        self.used.extend(self.catalog.parts_of(full_name));
        self.values.extend(self.catalog.parts_of(full_name));
        Ok(matrix)
    }

    /// Finds rows that are only looked up, and so may have any width.
    pub fn find_table(&mut self, full_name: String, shape: &[usize]) -> Result<Matrix> {
        let mut matrices = [self.catalog.matrix(&full_name, shape)?];
        self.take(&full_name, &mut matrices, 1)?;
        Ok(matrices[0])
    }

    /// Notes the use of a tensor, whose `matrices` are the parts of `count` wholes. In a GGUF, they
    /// get the scale that is named for them, unless the family has already read it as something else.
    fn take(&mut self, full_name: &str, matrices: &mut [Matrix], count: usize) -> Result<()> {
        self.used.extend(self.catalog.parts_of(full_name));
        let denominator = self.catalog.denominator(full_name);
        self.denominators.extend(denominator.map(|(name, extent)| (name.to_owned(), extent)));
        let stem = full_name.strip_suffix(".weight").filter(|_| self.is_gguf());
        let scale = stem.and_then(|stem| self.catalog.parts_of(&format!("{stem}.scale")).last());
        if let Some(scale) = scale.filter(|scale| !self.values.contains(scale)) {
            self.catalog.scale(scale, matrices, count)?;
            self.used.insert(scale);
        }
        Ok(())
    }

    pub fn integers(&mut self, name: Name, count: usize) -> Result<Vec<i64>> {
        let name = self.full_name(name);
        let integers = self.catalog.integers(&name, count)?;
        self.used.extend(self.catalog.parts_of(&name));
        Ok(integers)
    }

    /// Finds integers that are too many to be read with the headers.
    pub fn integer_table(&mut self, name: Name, shape: &[usize]) -> Result<IntegerTable> {
        let name = self.full_name(name);
        self.used.extend(self.catalog.parts_of(&name));
        self.catalog.integer_table(&name, shape)
    }

    /// Accepts a tensor that the files may have, and that has no effect on text.
    pub fn pass_over(&mut self, name: Name) {
        self.used.extend(self.catalog.parts_of(&self.full_name(name)));
    }

    /// Finds a matrix without making it resident.
    pub fn find(&mut self, full_name: String, shape: &[usize]) -> Result<Matrix> {
        let matrix = self.find_table(full_name.clone(), shape)?;
        self.check_columns(&full_name, matrix.columns).map(|()| matrix)
    }

    /// The same for [a stack](Catalog::stack).
    pub fn find_stack(
        &mut self,
        full_name: &str,
        shape: [usize; 3],
        parts: usize,
    ) -> Result<Vec<Matrix>> {
        let mut matrices = self.catalog.stack(full_name, shape, parts)?;
        self.take(full_name, &mut matrices, shape[0])?;
        self.check_columns(full_name, shape[2]).map(|()| matrices)
    }

    fn check_columns(&self, full_name: &str, columns: usize) -> Result<()> {
        if columns.is_multiple_of(COLUMN_STEP) {
            return Ok(());
        }
        Err(self.settings.beyond_limits(format_args!(
            "tensor `{full_name}` must have a multiple of {COLUMN_STEP} columns, but has {columns}"
        )))
    }

    pub fn keep(&mut self, matrix: Matrix) -> Projection {
        self.manifest.matrices.push(matrix);
        Projection {
            matrix: MatrixId(self.manifest.matrices.len() - 1),
            bias: None,
            outputs: matrix.rows,
        }
    }

    /// Keeps a matrix whose rows are so many equal `groups`, each with an input of its own.
    pub fn keep_grouped(&mut self, matrix: Matrix, groups: usize) -> Projection {
        self.keep_groups(matrix, groups, None)
    }

    pub fn keep_gathered(&mut self, gathered: Gathered) -> Projection {
        self.keep_groups(gathered.matrix(), gathered.groups, Some(gathered))
    }

    fn keep_groups(&mut self, whole: Matrix, groups: usize, from: Option<Gathered>) -> Projection {
        let projection = self.keep(whole);
        self.manifest.grouped.push(Grouped { matrix: projection.matrix, groups, gathered: from });
        projection
    }

    pub fn projection(&mut self, name: Name, outputs: usize, inputs: usize) -> Result<Projection> {
        let matrix = self.find(self.full_name(name), &[outputs, inputs])?;
        Ok(Projection { bias: self.bias(name, &[outputs])?, ..self.keep(matrix) })
    }

    /// The bias of the weight `name`, in a model that [has them](Self::has_biases).
    pub fn bias(&mut self, name: Name, shape: &[usize]) -> Result<Option<VectorId>> {
        Ok(self.find_bias(name, shape)?.map(|bias| self.keep_vector(bias, Transform::None)))
    }

    fn find_bias(&mut self, name: Name, shape: &[usize]) -> Result<Option<Matrix>> {
        let name = self.full_name(name);
        let name = name
            .strip_suffix(".weight")
            .map_or(format!("{name}_bias"), |stem| format!("{stem}.bias"));
        self.has_biases.then(|| self.find_values(&name, shape)).transpose()
    }

    /// Projections of the same `inputs`, each with its outputs. They are stored apart, or one
    /// after another in the tensor `fused`.
    pub fn projections<const N: usize>(
        &mut self,
        fused: Name,
        parts: [(Name, usize); N],
        inputs: usize,
    ) -> Result<[Projection; N]> {
        let outputs = parts.iter().map(|(_, outputs)| outputs).sum();
        let mut whole = None;
        if self.has(fused) {
            let weight = self.find(self.full_name(fused), &[outputs, inputs])?;
            whole = Some((weight, self.find_bias(fused, &[outputs, 1])?));
        }
        let (mut projections, mut start) = (Vec::new(), 0);
        for (name, outputs) in parts {
            let rows = start..start + outputs;
            projections.push(match whole {
                Some((weight, bias)) => {
                    let part = |bias: Matrix| Matrix {
                        rows: 1,
                        columns: outputs,
                        ..bias.slice(rows.clone())
                    };
                    let bias = bias.map(|bias| self.keep_vector(part(bias), Transform::None));
                    Projection { bias, ..self.keep(weight.slice(rows)) }
                }
                None => self.projection(name, outputs, inputs)?,
            });
            start += outputs;
        }
        Ok(std::array::from_fn(|part| projections[part]))
    }

    pub fn vector(
        &mut self,
        name: Name,
        shape: &[usize],
        transform: Transform,
    ) -> Result<VectorId> {
        let source = self.find_values(&self.full_name(name), shape)?;
        Ok(self.keep_vector(source, transform))
    }

    /// One vector of several tensors, which have the same `shape`.
    pub fn joined_vector(&mut self, names: &[Name], shape: &[usize]) -> Result<VectorId> {
        let find = |&name: &Name| self.find_values(&self.full_name(name), shape);
        let sources = names.iter().map(find).collect::<Result<_>>()?;
        self.manifest.vectors.push(Vector { sources, transform: Transform::None });
        Ok(VectorId(self.manifest.vectors.len() - 1))
    }

    pub fn keep_vector(&mut self, source: Matrix, transform: Transform) -> VectorId {
        self.manifest.vectors.push(Vector { sources: vec![source], transform });
        VectorId(self.manifest.vectors.len() - 1)
    }

    pub fn norm(&mut self, name: Name, width: usize) -> Result<Norm> {
        Ok(Norm {
            weight: self.vector(name, &[width], self.norm_transform)?,
            epsilon: self.epsilon,
        })
    }

    pub fn state(&mut self, state: State) -> StateId {
        self.manifest.states.push(state);
        StateId(self.manifest.states.len() - 1)
    }

    /// Takes so many floats for each token in the log of a tentative run, and gives their start.
    pub fn log(&mut self, floats: usize) -> usize {
        let start = self.log_floats;
        self.log_floats += floats.next_multiple_of(ALIGNMENT_FLOATS);
        start
    }

    pub fn lengths(&self) -> Lengths {
        let Manifest { matrices, vectors, mixtures, states, .. } = &self.manifest;
        Lengths([matrices.len(), vectors.len(), mixtures.len(), states.len()])
    }

    /// Says that a pass goes through what was loaded between two lengths so many more times.
    pub fn repeat(&mut self, [Lengths(start), Lengths(end)]: [Lengths; 2], repeats: usize) {
        let (matrices, mixtures) = (start[0]..end[0], start[2]..end[2]);
        self.manifest.looped = Loop { matrices, mixtures, repeats };
    }

    pub fn mixture(&mut self, mixture: Mixture) -> MixtureId {
        self.manifest.mixtures.push(mixture);
        MixtureId(self.manifest.mixtures.len() - 1)
    }

    /// A tensor of the decoder that nothing asked for, such as a bias, would change the logits if
    /// it were used. So it is refused, whatever the settings say. Other towers, and what else a
    /// draft head after the decoder's `layers` has, cannot change them. But no scale of a matrix that
    /// is used may be left out, even there.
    pub fn finish(self, layers: usize) -> Result<Manifest> {
        let layers_prefix = self.layers_prefix();
        let in_decoder = |name: &str| {
            let layer = name.strip_prefix(&layers_prefix).and_then(|rest| rest.split('.').next());
            if let Some(layer) = layer.and_then(|layer| layer.parse::<usize>().ok()) {
                // transformers leaves out the layers beyond the count, and llama.cpp refuses them.
                let is_head = || self.catalog.contains(&format!("blk.{layer}.nextn.enorm.weight"));
                return layer < layers || self.is_gguf() && !is_head();
            }
            let others = if self.is_gguf() { &OTHERS_IN_GGUF[..] } else { &OTHERS_IN_FOLDER };
            match name.strip_prefix(self.root) {
                Some(rest) => !others.iter().any(|start| rest.starts_with(start)),
                None => HEADS.iter().any(|head| name.starts_with(head.trim_end_matches("weight"))),
            }
        };
        let accounted_for = |name: &str| {
            // Older checkpoints hold a copy of the rotation's frequencies.
            self.used.contains(name) || name.ends_with(".inv_freq") || is_calibration(name)
        };
        let scales_a_used_matrix = |name: &str| {
            let (module, last) = name.rsplit_once('.').unwrap_or_default();
            last.contains("scale") && self.used.contains(&*format!("{module}.weight"))
        };
        let matters = |name: &str| in_decoder(name) || scales_a_used_matrix(name);
        match self.catalog.names().find(|name| !accounted_for(name) && matters(name)) {
            None => Ok(self.manifest),
            Some(name) => {
                let cause = format!("tensor `{name}` belongs to a feature that is not supported");
                let fix = "Use a version of the model without it";
                Err(Error::unsupported(self.catalog.path(), cause, fix))
            }
        }
    }
}
