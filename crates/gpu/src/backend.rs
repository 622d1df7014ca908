//! Operations as launches.

use spillway_ops::{Fused, Operation, Pattern, Result, Shares};
use spillway_scheduler::{ExpertDevice, Place, Scheduler};

use crate::driver::Buffer;
use crate::kernels::product::FEW_TOKENS;
use crate::key_values::Narrow;
use crate::machine::{Launcher, Machine};
use crate::stream::Common;

impl spillway_scheduler::Machine for Machine {
    const FUSIONS: &[Pattern] = &[
        Pattern::NormAndProducts,
        Pattern::ProductAndSum,
        Pattern::ProductAndGatedSum,
        Pattern::ProductBeforeRoute { most_tokens: FEW_TOKENS },
        Pattern::RouteAndSwiglu,
    ];

    fn launch(&mut self, fused: Fused, scheduler: &mut Scheduler) -> Result<()> {
        let last_products = self.last_products.take();
        let (mut launcher, _) = self.launcher();
        match fused.main() {
            Operation::BeginPass { tokens } => {
                scheduler.begin_pass(self, tokens)?;
                self.resident_layers = 0;
            }
            Operation::EndPass => scheduler.end_pass(self)?,
            Operation::RmsNorm { .. } | Operation::Project { .. } => {
                launcher.products(&fused.products());
                self.last_products = Some(fused.products());
            }
            Operation::ProjectGroups { out, x, matrix } => launcher.project_groups(out, x, matrix),
            Operation::Product { out, x, weights } => launcher.scratch_product(out, x, weights),
            Operation::Add { x, y, factor } => launcher.add(x, y, factor),
            Operation::Swiglu { gate, up } => launcher.swiglu(gate, up),
            Operation::Rowwise(x, rowwise) => launcher.rowwise(x, rowwise),
            Operation::Select(out, selection) => launcher.select(out, &selection),
            Operation::Pool(out, pooling) => launcher.pool(out, &pooling),
            Operation::Pick(out, picking) => launcher.pick_rows(out, &picking),
            Operation::Attend(out, attention) => launcher.attend(out, &attention),
            Operation::Remember(latents) => launcher.remember(&latents),
            Operation::AttendLatents(out, attention) => launcher.attend_latents(out, &attention),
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
                // A shared expert's last product need not end before the routed experts start.
                let is_beside = last_products.is_some_and(|last| !last.changes(x));
                if routed.is_resident {
                    self.run_resident(routed.mailbox, x, is_beside);
                }
                self.launcher().0.combine(routed.mailbox.layer, residual, scale);
                if routed.is_resident {
                    self.keep_busy();
                }
            }
        }
        self.stream.check()
    }

    fn reserve(&mut self, shares: Shares, scheduler: &mut Scheduler) -> Result<()> {
        self.divide(shares, scheduler)
    }

    fn write(&mut self, place: Place, bytes: &[u8]) -> Result<()> {
        let is_scratch = matches!(place, Place::Scratch(_));
        match self.locate(place, bytes.len()) {
            (_, offset, _) if is_scratch => self.stream.deliver(Common::Arena, offset / 4, bytes),
            (to, offset, Some(narrow)) => narrow.restore(&mut self.stream, (&to, offset), bytes),
            (to, offset, None) => self.stream.upload(&to, offset, bytes),
        }
        self.stream.check()
    }

    /// Other work goes with the download, in one submission.
    fn begin_read(&mut self, rows: usize) -> Result<()> {
        if self.resident_layers > 0 { self.start(rows) } else { Ok(()) }
    }

    fn read(&mut self, place: Place, bytes: &mut [u8]) -> Result<()> {
        match self.locate(place, bytes.len()) {
            (from, offset, Some(narrow)) => narrow.save(&mut self.stream, (&from, offset), bytes),
            (from, offset, None) => self.stream.download(&from, offset, bytes),
        }
    }
}

impl Machine {
    /// A pass finds the device idle, so its first layer is submitted by itself. Each submission then
    /// has twice the layers of the last, which the device runs while the host records.
    fn keep_busy(&mut self) {
        self.resident_layers += 1;
        if (self.resident_layers + 1).is_power_of_two() {
            self.stream.submit();
        }
    }

    fn locate(&mut self, place: Place, bytes: usize) -> (Buffer, usize, Option<Narrow>) {
        let (Launcher { arena, states, .. }, _) = self.launcher();
        match place {
            Place::Scratch(rows) => (arena.buffer.clone(), arena.byte_offset(rows), None),
            Place::State(sequence, state, positions) => {
                assert_eq!(bytes, states.shape(state).bytes_in(positions.clone()));
                let (buffer, offset) = states.locate(sequence, state, positions);
                (buffer.clone(), offset, Narrow::of(states.shape(state), states.bits))
            }
        }
    }
}
