//! Reading only the highest logits from a GPU.

use spillway_ops::{Backend, Result, shortlist};

use crate::Model;
use crate::arena::{Arena, decoded_rows};

pub struct Shortlists {
    /// Empty if the back end does not gain by them.
    floats: Vec<f32>,
}

impl Shortlists {
    pub fn floats(model: &Model, parallel: usize) -> usize {
        decoded_rows(model, parallel) * shortlist::floats(model.vocabulary_size())
    }

    pub fn new(Arena { model, parallel, .. }: &Arena, backend: &dyn Backend) -> Self {
        let floats = if backend.favors_shortlists() { Self::floats(model, *parallel) } else { 0 };
        Self { floats: vec![0.0; floats] }
    }

    /// Fills rows of `logits`, each of `width`, through `read`: from shortlists and with minus infinity
    /// if those have the `needed` highest, or else whole. Says whether they are whole.
    pub fn read(
        &mut self,
        needed: usize,
        (logits, width): (&mut [f32], usize),
        mut read: impl FnMut(&mut [f32]) -> Result<()>,
    ) -> Result<bool> {
        let length = shortlist::floats(width).min(self.floats.len());
        if length > 0 && needed <= shortlist::MOST_HIGHEST {
            let shortlists = &mut self.floats[..logits.len() / width * length];
            // First, while the device is still busy with the layers.
            logits.fill(f32::NEG_INFINITY);
            read(shortlists)?;
            let mut rows = shortlists.chunks(length).zip(logits.chunks_mut(width));
            if rows.all(|(shortlist, row)| shortlist::scatter(shortlist, row) >= needed) {
                return Ok(false);
            }
        }
        read(logits).map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use crate::branches::Branches;
    use crate::drafts::Drawer;
    use crate::sampler::ALL_LOGITS;
    use crate::{Backend, Drafts, Model, Options, TokenId};

    /// Its guesses are right, and its needs take turns.
    struct Recorder {
        needs: &'static [usize],
        rows: Vec<Vec<f32>>,
    }

    impl Drawer for Recorder {
        fn guess(&mut self, _: &mut [f32], position: usize) -> TokenId {
            position as TokenId
        }

        fn needed_logits(&self) -> usize {
            self.needs[self.rows.len() % self.needs.len()]
        }

        fn draw(&mut self, logits: &mut [f32]) -> Option<TokenId> {
            self.rows.push(logits.to_vec());
            Some(self.rows.len() as TokenId + 1)
        }

        fn remaining(&self) -> usize {
            usize::MAX
        }
    }

    /// A shortlist of this vocabulary has about eighteen logits.
    fn every_draw_gets_the_logits_that_it_needs(backend: Backend) {
        const NEEDS: &[usize] = &[1, 1, 1, 5, 5, ALL_LOGITS, 1, 18, 18, 18, 60];
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/qwen4/hf");
        let options = Options { backend, drafts: Drafts::Fixed(2), ..Options::default() };
        let plan = Model::open(path).unwrap().plan(&Options { context: Some(64), ..options });
        let mut session = plan.unwrap().load(|_, _| {}).unwrap();
        let [found, whole] = [NEEDS, &[ALL_LOGITS]].map(|needs| {
            session.forget_all();
            let generation = &mut session.begin(&[0], &[], Branches::default()).unwrap();
            let go_on = &mut |_: crate::Event| ControlFlow::Continue(());
            _ = session.read_chunk(generation, &[0], &|| false, go_on).unwrap();
            let mut recorder = Recorder { needs, rows: Vec::new() };
            while recorder.rows.len() < NEEDS.len() {
                let token = session.held(generation) as TokenId;
                session.decode_alone(generation, token, &mut recorder).unwrap();
            }
            session.end(generation);
            recorder.rows
        });
        assert!(found[..3].iter().all(|row| row.contains(&f32::NEG_INFINITY)));
        for ((found, whole), &needed) in found.iter().zip(whole).zip(NEEDS) {
            let mut ranked = Vec::from_iter(whole.iter().zip(found));
            ranked.sort_by(|a, b| b.0.total_cmp(a.0));
            assert!(ranked.iter().take(needed).all(|(whole, found)| whole == found), "{needed}");
        }
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn every_draw_on_a_gpu_gets_the_logits_that_it_needs() {
        every_draw_gets_the_logits_that_it_needs(Backend::Gpu);
    }

    #[test]
    #[ignore = "needs an NVIDIA card or the emulated driver"]
    fn every_draw_on_cuda_gets_the_logits_that_it_needs() {
        every_draw_gets_the_logits_that_it_needs(Backend::Cuda);
    }
}
