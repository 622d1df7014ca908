//! Operations as launches, and a decode's launches as graphs.

use spillway_ops::{Fused, Operation, Pattern, Result, Shares};
use spillway_scheduler::{Machine, Place, Scheduler};

use crate::kernels::elementwise::Strided;
use crate::kernels::{FEW_TOKENS, Launcher};
use crate::share::Share;

/// Layers that need no host are submitted in runs of about this many launches, so that the card
/// starts on a token while the host is still recording it.
const RUN_LAUNCHES: usize = 48;

impl Machine for Launcher {
    const FUSIONS: &[Pattern] = &[
        Pattern::NormAndProducts,
        Pattern::ProductAndSum,
        Pattern::ProductBeforeRoute { most_tokens: FEW_TOKENS },
        Pattern::RouteAndSwiglu,
        Pattern::SharedExpertInMix { most_tokens: FEW_TOKENS },
        Pattern::TokenMixerBatch { most_tokens: FEW_TOKENS },
    ];

    fn launch(&mut self, fused: Fused, scheduler: &mut Scheduler) -> Result<()> {
        match fused.main() {
            Operation::BeginPass { tokens } => {
                scheduler.begin_pass(self, tokens)?;
                self.share.iter_mut().for_each(Share::begin_pass);
            }
            Operation::EndPass => scheduler.end_pass(self)?,
            Operation::RmsNorm { .. } | Operation::Project { .. } => {
                self.products(&fused.products())
            }
            Operation::ProjectGroups { out, x, matrix } => self.project_groups(out, x, matrix),
            Operation::Product { out, x, weights } => self.scratch_product(out, x, weights),
            Operation::Add { x, y, factor } => self.add(x, y, factor),
            Operation::Swiglu { gate, up } => self.swiglu(gate, up),
            Operation::Rowwise(x, rowwise) => self.rowwise(x, rowwise),
            Operation::Select(out, selection) => self.select(out, &selection),
            Operation::Pool(out, pooling) => self.pool(out, &pooling),
            Operation::Pick(out, picking) => self.pick_rows(out, &picking),
            Operation::Attend(out, attention) => self.attend(out, &attention, fused),
            Operation::Remember(latents) => self.remember(&latents),
            Operation::AttendLatents(out, attention) => self.attend_latents(out, &attention, fused),
            Operation::GatedDelta(out, delta) => self.gated_delta(out, &delta, fused),
            Operation::Convolve(out, convolution) => self.convolve(out, &convolution, fused),
            Operation::Prefetch { mixture, x, norm, router } => {
                scheduler.expect(mixture.0, x, norm, router)
            }
            Operation::Route { mixture, logits } => {
                let routed = scheduler.route(self, mixture.0, logits.count);
                if logits.count <= FEW_TOKENS {
                    self.experts.write_table(scheduler.index(), mixture.0);
                }
                self.pick(routed.mailbox, logits, fused.swiglu());
            }
            Operation::Mix { residual, x, scale } => {
                let (layer, shared) = (scheduler.routed().mailbox.layer, fused.shared_expert());
                self.share.iter_mut().for_each(Share::begin_layer);
                // Before the hits, so that the CPU can work beside them.
                if x.count <= FEW_TOKENS && scheduler.expects_cpu(self, x.count) {
                    self.send_input(x);
                }
                self.start_experts(layer, x, shared.down);
                scheduler.mix(self, x)?;
                self.combine(layer, residual, scale, shared.gated);
                if x.count > FEW_TOKENS || self.queue.pending() >= RUN_LAUNCHES {
                    self.submit(x.count);
                }
            }
        }
        self.queue.check()
    }

    fn reserve(&mut self, shares: Shares, scheduler: &mut Scheduler) -> Result<()> {
        scheduler.resize(shares.slots)?;
        self.divide(shares)
    }

    fn write(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        let is_long = matches!(place, Place::Scratch(rows) if rows.count > FEW_TOKENS);
        let (is_state, to) = (matches!(place, Place::State(..)), self.locate(place, bytes.len()));
        self.queue.upload_rows(to, bytes);
        // The card copies a long chunk's embeddings while the host reads the next ones.
        if is_long {
            self.queue.submit();
        }
        if is_state { self.queue.finish() } else { self.queue.check() }
    }

    fn read(&mut self, place: Place, bytes: &mut [u8]) -> Result<()> {
        self.queue.download(self.locate(place, bytes.len()), bytes)
    }
}

impl Launcher {
    fn locate(&self, place: Place, bytes: usize) -> Strided {
        match place {
            Place::Scratch(rows) => Strided::packed(self.floats(rows)),
            Place::State(sequence, state, positions) => {
                self.states.locate(sequence, state, positions, bytes)
            }
        }
    }
}
