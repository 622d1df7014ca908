//! A picture of a service at one moment.

use std::time::SystemTime;

use super::{Progress, Recent, Work};
use crate::Session;

/// What a service holds and has done. Totals count from its start.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The back end's name.
    pub backend: &'static str,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// The most requests that are answered at once.
    pub parallel: usize,
    /// Requests that wait.
    pub queued: usize,
    /// Requests that are being read or answered.
    pub running: usize,
    /// Each request that waits or runs, in order of arrival.
    pub requests: Vec<Progress>,
    /// Whether idle time is being used to fill the cache, or to read an expected prompt.
    pub reading_ahead: bool,
    /// Whether the service has ended, and freed the model's memory.
    pub closed: bool,
    /// Conversations in memory, idle ones included.
    pub conversations: usize,
    /// The budget.
    pub memory_bytes: u64,
    /// How much of it is left to other programs for now.
    pub withheld_bytes: u64,
    /// The process's resident memory.
    pub resident_bytes: u64,
    /// The most that this has been.
    pub peak_memory_bytes: u64,
    /// The weights that stay in memory.
    pub dense_bytes: u64,
    /// Keys and values, recurrent state and checkpoints in memory.
    pub conversation_bytes: u64,
    /// The room that the expert cache has now.
    pub expert_cache_bytes: u64,
    /// Whether those three are on a card, and so outside `memory_bytes`.
    pub on_gpu: bool,
    /// Layers that have experts.
    pub layers: usize,
    /// Routed experts in all layers.
    pub experts: usize,
    /// How many the cache has room for.
    pub expert_slots: usize,
    /// How many it holds.
    pub cached_experts: usize,
    /// For each expert, layer after layer: 0 if it is not cached, or else 1 (cold) to 255 (hot).
    pub expert_heat: Vec<u8>,
    /// Prompt tokens that were read or reused, in total.
    pub prompt_tokens: u64,
    /// Those of them that were reused.
    pub cached_tokens: u64,
    /// Tokens of answers, in total.
    pub generated_tokens: u64,
    /// Time spent reading prompts, in total.
    pub prefill_seconds: f64,
    /// Time spent decoding, in total.
    pub decode_seconds: f64,
    /// Experts that decoding found in the cache, in total.
    pub expert_hits: u64,
    /// Experts that decoding had to read, in total.
    pub expert_misses: u64,
    /// Bytes read from the model's files, in total.
    pub disk_bytes_read: u64,
    /// The size of the saved checkpoints, of all models.
    pub state_bytes: u64,
    /// Checkpoints written since midnight UTC, by all processes that share the folder.
    pub state_written_today_bytes: u64,
    /// The most that this may be; zero if nothing is saved.
    pub state_daily_limit_bytes: u64,
    /// The work of the last minute.
    pub recent: Recent,
}

impl Status {
    /// Adds to the totals, and to the present second.
    pub(super) fn record(&mut self, work: Work) {
        self.prompt_tokens += work.cached_tokens + work.prefill_tokens;
        self.cached_tokens += work.cached_tokens;
        self.generated_tokens += work.generated_tokens;
        self.prefill_seconds += work.prefill_seconds;
        self.decode_seconds += work.decode_seconds;
        self.expert_hits += work.expert_hits;
        self.expert_misses += work.expert_misses;
        self.disk_bytes_read += work.disk_bytes_read;
        self.recent.advance(SystemTime::now()).add(work);
    }

    /// Records the reads that have brought the files' count to `total_bytes`.
    pub(super) fn record_reads(&mut self, total_bytes: u64) {
        let disk_bytes_read = total_bytes.saturating_sub(self.disk_bytes_read);
        self.record(Work { disk_bytes_read, ..Work::default() });
    }

    pub(super) fn close(&mut self) {
        (self.closed, self.running, self.conversations) = (true, 0, 0);
        (self.dense_bytes, self.conversation_bytes, self.expert_cache_bytes) = (0, 0, 0);
        (self.expert_slots, self.cached_experts) = (0, 0);
        self.expert_heat.fill(0);
    }

    /// Takes in everything but the totals and the process's own memory.
    pub(super) fn observe(&mut self, session: &mut Session) {
        (self.backend, self.memory_bytes) =
            (session.backend(), session.capacity().budgets.host_bytes);
        if let Some(archive) = session.archive() {
            self.state_bytes = archive.held_bytes();
            self.state_written_today_bytes = archive.written_today_bytes();
            self.state_daily_limit_bytes = archive.options.daily_limit_bytes;
        }
        let memory = session.memory_mut();
        let (arena, demand) = (memory.arena(), memory.demand(1));
        (self.context, self.parallel, self.experts) =
            (arena.context, arena.parallel, arena.experts);
        (self.dense_bytes, self.on_gpu) =
            (arena.costs.dense_bytes, arena.costs.card_bytes.is_some());
        self.conversations = demand.positions.iter().filter(|&&positions| positions > 0).count();
        let sequence_bytes: u64 =
            demand.positions.iter().map(|&positions| arena.sequence_bytes(positions)).sum();
        self.conversation_bytes = sequence_bytes + arena.lent_bytes(demand.borrowed_bytes);
        self.expert_slots = arena.shares(demand, 1).slots.min(arena.experts);
        self.expert_cache_bytes = self.expert_slots as u64 * arena.costs.slot_bytes;
        self.withheld_bytes = arena.ration.withheld_of_room();
        self.record_reads(memory.files().bytes_read());

        self.layers = arena.model.network().manifest().mixtures.len();
        // The root spreads out the many lukewarm experts.
        let shade =
            |(heat, is_cached): (u16, bool)| if is_cached { heat.isqrt().max(1) as u8 } else { 0 };
        self.expert_heat.clear();
        self.expert_heat.extend(memory.heat().map(shade));
        self.cached_experts = self.expert_heat.iter().filter(|&&shade| shade > 0).count();
    }
}
