//! Inkling-2-Mini: attention with a relative bias, mostly to a window, and then routed experts. The
//! result of each goes through a short convolution. Inputs come from attention over depth, and the
//! middle layers run three times.

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use spillway_formats::Result;
use spillway_ops::{
    Gating, MOST_EXPERTS, MOST_PICKS, Norm, Router, Rows, Rowwise, Score, Transform, VectorId,
};

use super::layers_of_kind;
use crate::blocks::{
    Decoder, EXPERTS_PER_TOKEN, ExpertNames, ExpertTensors, Experts, ExpertsConfig, FINAL_NORM,
    History, Layer, LogScale, MessageGate, Output, Place, RelativeAttention, RelativeConfig,
    RelativeState, Schedule, ShortConvolution, layer_count,
};
use crate::loader::Loader;
use crate::settings::Setting::{Flag, Number, Text};
use crate::settings::{MAXIMUM_WIDTH, Name, Settings};
use crate::step::Step;

const EXPERTS: ExpertNames = ExpertNames {
    inner_width: Name("intermediate_size", "expert_feed_forward_length"),
    per_token: EXPERTS_PER_TOKEN,
    routers: &["mlp.gate.weight"],
    tensors: &[ExpertTensors::Interleaved(["mlp.experts.w13_weight", "mlp.experts.w2_weight"])],
    scales: None,
};

/// A layer has four inputs: those of the queries, the keys and the values, and then this one.
const EXPERTS_INPUT: usize = 3;

pub fn load(loader: &mut Loader) -> Result<Decoder> {
    let settings = loader.settings;
    for (feature, name, harmless) in [
        ("biases", Name("q_bias", ""), Flag(false)),
        ("biases", Name("o_bias", ""), Flag(false)),
        ("shared experts", Name("n_shared_experts", "expert_shared_count"), Number(0.0)),
        ("other values", Name("use_value_norm_no_gamma", ""), Flag(true)),
        ("other values", Name("attn_res_normalize_values", ""), Flag(true)),
        ("another router", Name("scoring_func", ""), Text("sigmoid")),
        ("another router", Name("", "expert_gating_func"), Number(2.0)),
        ("rotation", Name("", "rope.dimension_count"), Number(0.0)),
    ] {
        settings.refuse(feature, name, &[harmless])?;
    }
    // transformers has a default for it, and llama.cpp has none.
    if !loader.is_gguf() {
        settings.required_positive(Name("final_logit_softcapping", ""))?;
    }
    (loader.has_logit_cap, loader.has_padded_head) = (true, true);
    loader.synonyms = &[("embed_tokens", "embed")];

    let (schedule, sliding) = (Schedule::read(&settings)?, sliding_layers(&settings)?);
    let experts = experts(&settings)?;
    let embedding_norm =
        loader.norm(Name("embed_norm.weight", "token_embd_norm.weight"), loader.width)?;
    let (mut later, mut lengths) = (Vec::new(), [loader.lengths(); 2]);
    let first_turn = |loader: &mut Loader, layer: usize| {
        if layer == schedule.looped.start {
            lengths[0] = loader.lengths();
        }
        let weights = Weights::load(loader, (layer, &schedule.looped), sliding[layer], experts)?;
        if layer + 1 == schedule.looped.end {
            lengths[1] = loader.lengths();
        }
        let (weights, norm) = (Arc::new(weights), (layer == 0).then_some(embedding_norm));
        let mut turns = (schedule.places.iter().enumerate())
            .filter(|(_, place)| place.layer == layer)
            .map(|(number, &place)| (number, Turn::new(loader, weights.clone(), place, norm)));
        let (_, first) = turns.next().expect("every layer has a turn");
        later.extend(turns);
        Ok(first)
    };
    let mut decoder = Decoder::load_with(loader, Vec::new(), first_turn, |loader| {
        let query = Name("attn_res.output_query", "output_res_query.weight");
        let query = loader.vector(query, &[loader.width], Transform::None)?;
        Ok(Output::Depth(schedule.output(query, loader.norm(FINAL_NORM, loader.width)?)))
    })?;
    later.sort_by_key(|&(number, _)| number);
    later.into_iter().for_each(|(number, turn)| decoder.layers.insert(number, Box::new(turn)));
    loader.repeat(lengths, schedule.rounds - 1);
    decoder.log_scale = Some(LogScale::read(&settings)?);
    Ok(decoder)
}

/// The tensors have to agree, so no default can be wrong.
fn sliding_layers(settings: &Settings) -> Result<Vec<bool>> {
    let pattern = Name("", "attention.sliding_window_pattern");
    if let Some(listed) = layers_of_kind(settings, &["hybrid_sliding", "hybrid"], pattern)? {
        return Ok(listed);
    }
    let local = settings.list(Name("local_layer_ids", ""))?;
    let slides = |layer| local.as_ref().map_or(layer % 6 < 5, |local| local.contains(&layer));
    Ok((0..layer_count(settings)? as i64).map(slides).collect())
}

fn experts(settings: &Settings) -> Result<ExpertsConfig> {
    let experts = [Name("num_local_experts", "expert_count"), Name("n_routed_experts", "")];
    let experts = settings.count(settings.first_of(&experts), 1..=MOST_EXPERTS)?;
    let inner_width = settings.first_of(&[EXPERTS.inner_width, Name("moe_intermediate_size", "")]);
    let scale = [Name("routed_scaling_factor", "expert_weights_scale"), Name("route_scale", "")];
    let scale = settings.required_positive(settings.first_of(&scale))?;
    let gating = Gating::Softcapped {
        gate_cap: settings.required_positive(Name("mlp_gate_softcap", "activation.situ_beta"))?,
        up_cap: settings
            .required_positive(Name("mlp_up_softcap", "activation.situ_linear_beta"))?,
    };
    Ok(ExpertsConfig {
        names: &EXPERTS,
        experts,
        experts_per_token: settings.count(EXPERTS_PER_TOKEN, 1..=experts.min(MOST_PICKS))?,
        inner_width: settings.count(inner_width, 1..=MAXIMUM_WIDTH)?,
        router: Router { score: Score::Sigmoid, scale, ..Router::softmax(true) },
        gating,
        selection_bias: None,
    })
}

/// What the turns of a layer share.
#[derive(Debug)]
struct Weights {
    /// For each input. The first layer's attention takes the embedding as it is, and has no query.
    queries: [Option<VectorId>; 4],
    norms: [Norm; 4],
    gates: Vec<MessageGate>,
    attention: RelativeAttention,
    experts: Experts,
    /// After the attention, and after the experts.
    convolutions: [ShortConvolution; 2],
}

impl Weights {
    fn load(
        loader: &mut Loader,
        (layer, looped): (usize, &Range<usize>),
        slides: bool,
        mut experts: ExpertsConfig,
    ) -> Result<Self> {
        let width = loader.width;
        let mut norm = |name| loader.norm(name, width);
        let [query, key, value] = match slides {
            true => [norm(Name("attn_norm.weight", "attn_norm.weight"))?; 3],
            false => [
                norm(Name("q_input_norm.weight", "attn_q_inp_norm.weight"))?,
                norm(Name("k_input_norm.weight", "attn_k_inp_norm.weight"))?,
                norm(Name("v_input_norm.weight", "attn_v_inp_norm.weight"))?,
            ],
        };
        let norms = [query, key, value, norm(Name("mlp_norm.weight", "ffn_norm.weight"))?];
        let mut queries = [None; 4];
        if let Some(number) = layer.checked_sub(1) {
            let (name, rows) =
                (format!("attn_res.attn_queries.{number}"), if slides { 1 } else { 3 });
            let found = rows_of(loader, (&name, "attn_res_query.weight"), rows, 0..rows)?;
            (0..EXPERTS_INPUT).for_each(|which| queries[which] = Some(found[which % rows]));
        }
        let name = format!("attn_res.mlp_queries.{layer}");
        queries[EXPERTS_INPUT] = rows_of(loader, (&name, "ffn_res_query.weight"), 1, 0..1)?.pop();

        let bias = Name("mlp.gate.bias", "exp_probs_b.bias");
        let bias =
            loader.has(bias).then(|| loader.vector(bias, &[experts.experts], Transform::None));
        experts.router.selection_bias = bias.transpose()?;
        Ok(Self {
            queries,
            norms,
            gates: if looped.contains(&layer) { gates(loader, layer, looped)? } else { Vec::new() },
            attention: RelativeConfig::read(loader, layer, slides)?.load(loader)?,
            experts: experts.load(loader, None)?,
            convolutions: [
                ShortConvolution::load(loader, Name("attn_sconv", "attn_post_conv"), width, None)?,
                ShortConvolution::load(loader, Name("mlp_sconv", "ffn_post_conv"), width, None)?,
            ],
        })
    }
}

/// `some` of the `rows` of a tensor of queries, which a folder keeps outside the layers.
fn rows_of(
    loader: &mut Loader,
    names: (&str, &'static str),
    rows: usize,
    some: Range<usize>,
) -> Result<Vec<VectorId>> {
    let name = if loader.is_gguf() {
        loader.full_name(Name("", names.1))
    } else {
        loader.outside_layers(names.0)
    };
    let all = loader.find_values(&name, &[rows, loader.width])?;
    Ok(some.map(|row| loader.keep_vector(all.slice(row..row + 1), Transform::None)).collect())
}

fn gates(loader: &mut Loader, layer: usize, looped: &Range<usize>) -> Result<Vec<MessageGate>> {
    let queries = if loader.is_gguf() {
        rows_of(loader, ("", "loop_msg_query.weight"), 4, 0..4)?
    } else {
        // One tensor has those of the queries and the experts for all layers, and one the others.
        let (rows, own) = (2 * looped.len(), 2 * (layer - looped.start));
        let outer = rows_of(loader, ("middle_cycle_cross_pass_queries", ""), rows, own..own + 2)?;
        let inner =
            rows_of(loader, ("middle_cycle_cross_pass_kv_queries", ""), rows, own..own + 2)?;
        vec![outer[0], inner[0], inner[1], outer[1]]
    };
    let stems = [
        Name("controllers.attn.", "loop_q_ctrl_"),
        Name("controllers.k.", "loop_k_ctrl_"),
        Name("controllers.v.", "loop_v_ctrl_"),
        Name("controllers.mlp.", "loop_ffn_ctrl_"),
    ];
    zip(stems, queries).map(|(stem, query)| MessageGate::load(loader, stem, query)).collect()
}

/// A layer in one round, with the state of that round.
#[derive(Debug)]
struct Turn {
    weights: Arc<Weights>,
    place: Place,
    embedding_norm: Option<Norm>,
    attention: RelativeState,
    histories: [History; 2],
}

impl Turn {
    fn new(
        loader: &mut Loader,
        weights: Arc<Weights>,
        place: Place,
        embedding_norm: Option<Norm>,
    ) -> Self {
        let attention = weights.attention.state(loader);
        let histories = weights.convolutions.each_ref().map(|it| it.history(loader));
        Self { weights, place, embedding_norm, attention, histories }
    }

    /// Puts one of the layer's inputs for a block in `out`.
    fn input(&self, step: &mut Step, out: Rows, block: Range<usize>, which: usize) {
        let place = if which == EXPERTS_INPUT { self.place.with_sum() } else { self.place };
        step.scope(|step| {
            let found = step.rows(out.count, out.width);
            match self.weights.queries[which] {
                None => step.copy_columns((found, 0), (step.frame.x.slice(block), 0), out.width),
                Some(query) if place.has_messages() => {
                    self.weights.gates[which].recall(step, place, found, block, query)
                }
                Some(query) => place.recall(step, found, block, query),
            }
            step.rms_norm_into(out, found, self.weights.norms[which]);
        });
    }

    /// Adds a block's `result` of the attention or of the experts to the sum, through its convolution.
    fn add(&self, step: &mut Step, which: usize, result: Rows, block: Range<usize>) {
        let rows = [step.frame.embedded.slice(block.clone()), result, Rows::empty(result.count)];
        let (place, adds) = ((&self.histories[which], block), self.place.has_sum || which > 0);
        self.weights.convolutions[which].apply(step, place, rows, adds);
    }
}

impl Layer for Turn {
    fn mix_tokens(&self, step: &mut Step, x: Rows) {
        let (Weights { attention, experts, norms, .. }, sum) =
            (&*self.weights, step.frame.embedded);
        if let Some(norm) = self.embedding_norm {
            step.for_each_block(|step, block| {
                let normed = step.rms_norm(sum.slice(block.clone()), norm);
                step.copy_columns((x.slice(block), 0), (normed, 0), sum.width);
            });
        }
        experts.prefetch(step, sum, None);
        let is_shared = norms[0] == norms[1] && !self.place.has_messages();
        step.for_each_block(|step, block| {
            let [result] = self.histories[0].inputs(step, block.len());
            let normed = step.rows(block.len(), sum.width);
            attention.forward(step, (&self.attention, block.clone()), result, |step, which| {
                if which == 0 || !is_shared {
                    self.input(step, normed, block.clone(), which);
                }
                normed
            });
            self.add(step, 0, result, block);
        });
    }

    fn feed_forward(&self, step: &mut Step, x: Rows) {
        let (experts, [result]) = (&self.weights.experts, self.histories[1].inputs(step, x.count));
        let normed = step.rows(result.count, result.width);
        experts.route(step, |step, block| {
            self.input(step, normed.slice(block.clone()), block.clone(), EXPERTS_INPUT);
            normed.slice(block)
        });
        step.ops.rowwise(result, Rowwise::Fill(0.0));
        experts.add_to(step, result, normed, 1.0);
        self.add(step, 1, result, 0..x.count);
        self.place.close(step);
    }

    fn accept(&self, step: &mut Step, tokens: usize) {
        self.weights.attention.accept(step, &self.attention, tokens);
        for (convolution, history) in self.weights.convolutions.iter().zip(&self.histories) {
            convolution.accept(step, history, tokens);
        }
    }
}
