//! A plan: where every byte will go.

use spillway_ops::Device;

use crate::arena::Demand;
use crate::capacity::{Capacity, PAGE_TABLE_SHARE};
use crate::choice::{Candidate, Chooser, count_leftovers};
use crate::device::{self, FindDevice};
use crate::estimate::Supply;
use crate::machine::Machine;
use crate::planner::Planner;
use crate::probe::{self, Speeds, Timings, WEIGHT_BYTES};
use crate::recovery::Recovery;
use crate::{
    Backend, Bytes, Choice, Drafts, Error, ErrorKind, Estimate, Fix, Item, Model, Options, Prompt,
    Result, Session, Setting,
};

/// Where every byte will go. The session that it loads obeys it.
pub struct Plan {
    device: Box<dyn Device>,
    find_again: FindDevice,
    capacity: Capacity,
    options: Options,
    machine: Machine,
    choice: Option<Choice>,
}

// A plan and its session hold their model, so this method cannot be in the model's own file.
impl Model {
    /// Decides where every byte goes. A budget that cannot work is refused here, with the smallest
    /// one that can. With [`Backend::Auto`], a GPU that is not known yet is checked first, which
    /// takes a few seconds.
    pub fn plan(&self, options: &Options) -> Result<Plan> {
        self.plan_announcing(options, |_| {})
    }

    /// The same, but `on_check` is given the hardware in words before each such check.
    pub fn plan_announcing(
        &self,
        options: &Options,
        mut on_check: impl FnMut(&str),
    ) -> Result<Plan> {
        device::threads(options)?;
        Plan::new(&self.with_drafts(options.drafts)?, options, Choice::open(), &mut on_check)
    }
}

impl Plan {
    /// On one of the back ends that `choice` has not passed over.
    fn new(
        model: &Model,
        options: &Options,
        choice: Choice,
        on_check: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        let machine = Machine::detect();
        let (Candidate { device, capacity }, choice) =
            Chooser { model, options, machine, on_check }.choose(choice)?;
        let find_again = device::finder(&*device, options);
        Ok(Self { device, find_again, capacity, options: options.clone(), machine, choice })
    }

    /// For tests: takes the device from `find`, now and after a failure.
    #[doc(hidden)]
    pub fn with_devices(mut self, find: FindDevice) -> Result<Self> {
        (self.device, self.find_again) = (find()?, find);
        Ok(self)
    }

    /// The back end that was chosen: `cpu`, `gpu` or `cuda`.
    pub fn backend(&self) -> &'static str {
        self.device.backend()
    }

    /// Why, if [`Backend::Auto`] had a GPU to consider.
    pub fn choice(&self) -> Option<&Choice> {
        self.choice.as_ref()
    }

    /// The hardware, in words.
    pub fn device(&self) -> String {
        self.device.description()
    }

    /// The budget for resident memory plus page cache.
    pub fn memory_bytes(&self) -> u64 {
        self.capacity.budgets.host_bytes
    }

    /// The smallest such budget that works at this context.
    pub fn minimum_memory_bytes(&self) -> u64 {
        self.planner().minimum(self.context()).host_bytes
    }

    /// The budget for the card, if the device has memory of its own.
    pub fn gpu_memory_bytes(&self) -> Option<u64> {
        self.capacity.budgets.card_bytes
    }

    /// The smallest such budget that works at this context.
    pub fn minimum_gpu_memory_bytes(&self) -> Option<u64> {
        self.planner().minimum(self.context()).card_bytes
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.capacity.arena.context
    }

    /// The expert cache while decoding at the start of the context. It gives way as that fills.
    pub fn expert_cache_bytes(&self) -> u64 {
        self.expert_slots() as u64 * self.capacity.arena.costs.slot_bytes
    }

    /// How many experts that cache holds.
    pub fn expert_slots(&self) -> usize {
        self.capacity.expert_slots()
    }

    /// How many experts a second cache holds in host memory, between a card and the disk.
    pub fn host_expert_slots(&self) -> usize {
        self.planner().host_slots(self.capacity.budgets, self.context())
    }

    /// The part of that cache that the system will not pin, and that reaches the card more slowly.
    pub fn unpinned_bytes(&self) -> u64 {
        let bytes = self.host_expert_slots() as u64 * self.capacity.arena.costs.host_slot_bytes;
        self.device.pinnable_bytes().map_or(0, |limit| bytes.saturating_sub(limit))
    }

    /// How many routed experts the model has, in all layers.
    pub fn experts(&self) -> usize {
        self.capacity.arena.experts
    }

    /// The longest run of a new prompt that goes through the layers together.
    pub fn prefill_chunk_tokens(&self) -> usize {
        self.capacity.prefill_chunk_tokens()
    }

    /// Every use of memory while decoding the last token of the context.
    pub fn items(&self) -> Vec<Item> {
        let (arena, costs, context) =
            (&self.capacity.arena, self.capacity.arena.costs, self.context());
        let (on_gpu, borrowed_bytes) =
            (costs.card_bytes.is_some(), arena.planned_checkpoint_bytes());
        let mut demand = Demand::alone(context, borrowed_bytes);
        if self.options.drafts == Drafts::Auto {
            demand.drafts = arena.most_drafts(demand);
        }
        let shares = arena.shares(demand, 1);
        let working_bytes = costs.overhead_bytes
            + shares.tokens as u64 * costs.token_bytes
            + shares.scratch_floats as u64 * 4;
        let device_items = [
            ("dense weights", costs.dense_bytes),
            ("expert cache", shares.slots as u64 * costs.slot_bytes),
            ("keys and values", shares.most_positions() as u64 * costs.position_bytes),
            ("recurrent state", costs.recurrent_bytes),
            ("checkpoint", if on_gpu { 0 } else { borrowed_bytes }),
            ("working memory", working_bytes),
        ];
        let mut items = Vec::from(device_items.map(|(name, bytes)| Item { name, bytes, on_gpu }));
        items.extend(self.planner().host_items(context));
        let bytes = self.host_expert_slots() as u64 * costs.host_slot_bytes;
        items.push(Item { name: "second expert cache", bytes, on_gpu: false });
        items.push(Item {
            name: "decoding images",
            bytes: self.capacity.image_host_bytes,
            on_gpu: false,
        });
        let host_bytes: u64 = items.iter().filter(|item| !item.on_gpu).map(|item| item.bytes).sum();
        items.push(Item {
            name: "page tables",
            bytes: host_bytes / PAGE_TABLE_SHARE,
            on_gpu: false,
        });
        items.retain(|item| item.bytes > 0);
        items
    }

    /// Times the back end and the model's disk for about a second, and predicts the speeds.
    pub fn estimate(&self) -> Result<Estimate> {
        self.estimate_with_disk(probe::model_disk(&self.capacity.arena.model)?)
    }

    /// The same for a model whose weights are not here yet, with the disk that they will be on.
    pub fn estimate_with_disk(&self, bytes_per_second: f64) -> Result<Estimate> {
        self.estimate_from(&mut Timings::new(bytes_per_second))
    }

    /// The same, measuring only what `timings` lacks.
    #[doc(hidden)]
    pub fn estimate_from(&self, timings: &mut Timings) -> Result<Estimate> {
        let arena = &self.capacity.arena;
        let encoding = arena.model.network().manifest().typical_encoding();
        let bytes = WEIGHT_BYTES.min(arena.costs.dense_bytes);
        let (fresh_bytes_per_second, speeds) =
            timings.get_or_measure((self.backend(), encoding), || {
                let device = (self.find_again)()?;
                Ok((
                    probe::fresh_memory(&self.options, bytes)?,
                    Speeds::measure(device, encoding, bytes)?,
                ))
            })?;
        let supply =
            Supply { disk_bytes_per_second: timings.disk_bytes_per_second, fresh_bytes_per_second };
        Ok(Estimate::of(&self.capacity, &self.options, speeds, supply))
    }

    /// Refuses a prompt of so many tokens as a session would, without the wait for loading.
    pub fn check_prompt(&self, tokens: usize) -> Result<()> {
        self.capacity.check_length(tokens)
    }

    /// The same for a prompt's images.
    pub fn check_images(&self, prompt: &Prompt) -> Result<()> {
        self.capacity.check_images(prompt)
    }

    /// Reads the dense weights. `progress` is given the bytes done and the bytes in all. A GPU
    /// that [`Backend::Auto`] chose, and that fails in this, gives way to the next back end.
    pub fn load(mut self, mut progress: impl FnMut(u64, u64)) -> Result<Session> {
        loop {
            let backend = device::backend_of(&*self.device);
            let Some(mut choice) = self.choice.clone().filter(|_| backend != Backend::Cpu) else {
                return self.load_here(&mut progress);
            };
            let (model, options) = (self.capacity.arena.model.clone(), self.options.clone());
            let (hardware, context) = (self.device(), Some(self.context()));
            match count_leftovers(backend, || self.load_here(&mut progress)) {
                Err(error) if error.kind() == ErrorKind::Device => {
                    let reason = format!("could not load the model: {}", error.cause());
                    choice.pass_over(backend, &hardware, &reason, true);
                }
                result => return result,
            }
            // The caller may have counted on the context.
            let plan = |options: &Options| Self::new(&model, options, choice.clone(), &mut |_| {});
            self = plan(&Options { context, ..options.clone() }).or_else(|_| plan(&options))?;
        }
    }

    fn load_here(mut self, progress: &mut dyn FnMut(u64, u64)) -> Result<Session> {
        // Left to fill its cache, such a plan would be killed by the system, perhaps hours later.
        let most = self.planner().maximum(self.context(), self.capacity.budgets.card_bytes);
        let limits = [
            (
                Setting::Memory,
                Some(self.capacity.budgets.host_bytes.min(most.host_bytes)),
                Some(self.machine.total_bytes),
                "this machine or container has",
            ),
            (
                Setting::GpuMemory,
                self.capacity.budgets.card_bytes.min(most.card_bytes),
                self.capacity.arena.costs.card_bytes,
                "is free on the GPU",
            ),
        ];
        for (setting, peak, limit, what) in limits {
            if let Some(limit) = limit.filter(|&limit| peak > Some(limit)) {
                let message = format!("is more than the {} that {what}.", Bytes(limit));
                let error = Error::about(setting, ErrorKind::Budget, message);
                return Err(error.fixed_by([Fix::Lower(setting)]));
            }
        }
        let host_slots = self.host_expert_slots();
        self.device.set_host_slots(host_slots);
        let recovery =
            Recovery { find: self.find_again, numerics: self.device.numerics(), host_slots };
        Session::load(self.device, recovery, self.capacity, self.options, self.choice, progress)
    }

    fn planner(&self) -> Planner<'_> {
        Planner {
            model: &self.capacity.arena.model,
            options: &self.options,
            costs: self.capacity.arena.costs,
        }
    }
}
