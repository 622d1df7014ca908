//! Operations as launches.

use spillway_ops::{Fused, Operation, Pattern, Result, Shares};
use spillway_scheduler::{Place, Scheduler};
use wgpu::Buffer;

use crate::kernels::product::FEW_TOKENS;
use crate::machine::{Launcher, Machine};

impl spillway_scheduler::Machine for Machine {
    const FUSIONS: &[Pattern] = &[
        Pattern::NormAndProducts,
        Pattern::ProductAndSum,
        Pattern::ProductAndGatedSum,
        Pattern::ProductBeforeRoute { most_tokens: FEW_TOKENS },
        Pattern::RouteAndSwiglu,
    ];

    fn launch(&mut self, fused: Fused, scheduler: &mut Scheduler) -> Result<()> {
        let (mut launcher, _) = self.launcher();
        match fused.main() {
            Operation::BeginPass { tokens } => scheduler.begin_pass(self, tokens)?,
            Operation::EndPass => scheduler.end_pass(self)?,
            Operation::RmsNorm { .. } | Operation::Project { .. } => {
                launcher.products(&fused.products())
            }
            Operation::Product { out, x, weights } => launcher.scratch_product(out, x, weights),
            Operation::Add { x, y, factor } => launcher.add(x, y, factor),
            Operation::Swiglu { gate, up } => launcher.swiglu(gate, up),
            Operation::Rowwise(x, rowwise) => launcher.rowwise(x, rowwise),
            Operation::Select(out, selection) => launcher.select(out, &selection),
            Operation::Attend(out, attention) => launcher.attend(out, &attention),
            Operation::GatedDelta(out, delta) => launcher.gated_delta(out, &delta),
            Operation::Convolve(out, convolution) => launcher.convolve(out, &convolution),
            Operation::Prefetch { mixture, x, norm, router } => {
                scheduler.expect(mixture.0, x, norm, router)
            }
            Operation::Route { mixture, logits } => {
                let routed = scheduler.route(self, mixture.0, logits.count);
                self.route(routed, scheduler.index(), logits, fused.swiglu());
            }
            Operation::Mix { residual, x, scale } => {
                let routed = scheduler.routed();
                scheduler.mix(self, x)?;
                self.combine(routed, residual, x, scale);
            }
        }
        self.stream.check()
    }

    fn reserve(&mut self, shares: Shares, scheduler: &mut Scheduler) -> Result<()> {
        self.divide(shares, scheduler)
    }

    fn write(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        let (buffer, offset) = self.locate(place, bytes.len());
        self.stream.upload(&buffer, offset, bytes);
        self.stream.check()
    }

    fn read(&mut self, place: Place, bytes: &mut [u8]) -> Result<()> {
        let (buffer, offset) = self.locate(place, bytes.len());
        self.stream.download(&buffer, offset, bytes)
    }
}

impl Machine {
    fn locate(&mut self, place: Place, bytes: usize) -> (Buffer, usize) {
        let (Launcher { arena, states, .. }, _) = self.launcher();
        let (buffer, offset) = match place {
            Place::Scratch(rows) => (&arena.buffer, arena.byte_offset(rows)),
            Place::State(sequence, state, positions) => {
                assert_eq!(bytes, states.shape(state).bytes(positions.len()));
                states.locate(sequence, state, positions)
            }
        };
        (buffer.clone(), offset)
    }
}
