//! The planner: from a model, a machine and a request to the budgets and the context.

use spillway_ops::{Costs, Expert};

use crate::arena::{Arena, MINIMUM_CHUNK_TOKENS, MOST_PARALLEL, paused_bytes};
use crate::capacity::{Budgets, Capacity, IMAGE_SHARE, PAGE_TABLE_SHARE, with_page_tables};
use crate::conversations::EXTRA_CHECKPOINTS;
use crate::machine::Machine;
use crate::runner::{scored_rows_bytes, staging_bytes};
use crate::sampler::Sampler;
use crate::state::checkpoint_bytes;
use crate::{Bytes, Error, ErrorKind, Fix, Model, Options, Result, Setting, Size, archive};

/// The program's code and libraries, its main stack, the chat template and the allocator's slack.
/// With a tiny model the whole command takes 13 MB; the rest is margin.
const PROGRAM_BYTES: u64 = 32_000_000;

/// Copies of a conversation as tokens and as text, for each token of context and each answer.
const CONVERSATION_BYTES_PER_TOKEN: u64 = 64;

/// Of the free memory, in percent: what an automatic budget takes, and what it stretches to if the
/// model needs more.
pub const AUTOMATIC_PERCENT: u64 = 60;
const STRETCHED_PERCENT: u64 = 90;

/// An automatic context is never shorter than this, unless the model's own is.
const SHORTEST_AUTOMATIC_CONTEXT: usize = 2048;

/// One use of memory.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Item {
    /// What it is for, in words.
    pub name: &'static str,
    /// Its size with the context full.
    pub bytes: u64,
    /// Whether it counts against the budget of a discrete GPU instead of the host's.
    pub on_gpu: bool,
}

/// The arithmetic of a plan, for one model on one device.
pub struct Planner<'a> {
    pub model: &'a Model,
    pub options: &'a Options,
    pub costs: Costs,
}

impl Planner<'_> {
    /// What the host holds whatever the passes do.
    pub fn host_items(&self, context: usize) -> Vec<Item> {
        let (model, parallel) = (self.model, self.parallel());
        // A short request may start beside those, while a long prompt is read.
        let writers = parallel + 1;
        let tokenizer_bytes = model.tokenizer().map_or(0, |tokenizer| tokenizer.heap_bytes());
        let tables = self.experts() * size_of::<Expert>()
            + writers * Sampler::bytes(model.vocabulary_size())
            + staging_bytes(model, parallel);
        let conversation_bytes = (parallel * context) as u64 * CONVERSATION_BYTES_PER_TOKEN;
        let mut items = vec![
            ("program and tables", PROGRAM_BYTES + tables as u64 + conversation_bytes),
            ("tokenizer", tokenizer_bytes as u64),
            ("threads, read buffers and drivers", self.costs.host_bytes),
            (
                "schemas and tools",
                if self.options.constraints { model.constraint_bytes(writers) } else { 0 },
            ),
            (
                "saving checkpoints",
                self.options.state.as_ref().map_or(0, |_| archive::MEMORY_BYTES as u64),
            ),
            ("the server or other caller", self.options.reserved_bytes),
            ("files of images", model.check_vision().map_or(0, |()| self.options.image_file_bytes)),
        ];
        if self.costs.card_bytes.is_some() {
            let bytes = self.borrowed_bytes(parallel + EXTRA_CHECKPOINTS + 1);
            items.push(("checkpoints and scored rows", bytes));
            items.push(("a paused chunk", paused_bytes(model, self.longest_chunk(context))));
        }
        items.into_iter().map(|(name, bytes)| Item { name, bytes, on_gpu: false }).collect()
    }

    fn host_bytes(&self, context: usize) -> u64 {
        self.host_items(context).iter().map(|item| item.bytes).sum()
    }

    fn parallel(&self) -> usize {
        self.options.parallel.unwrap_or(1)
    }

    fn borrowed_bytes(&self, checkpoints: usize) -> u64 {
        checkpoints as u64 * checkpoint_bytes(self.model) + scored_rows_bytes(self.model)
    }

    fn longest_chunk(&self, context: usize) -> usize {
        context.min(self.costs.maximum_tokens)
    }

    fn experts(&self) -> usize {
        self.model.network().manifest().mixtures.iter().map(|layer| layer.experts.len()).sum()
    }

    fn arena(&self, budgets: Budgets, context: usize) -> Arena {
        let bytes = budgets.card_bytes.unwrap_or(self.spare_host_bytes(budgets, context));
        Arena {
            model: self.model.clone(),
            costs: self.costs,
            bytes,
            context,
            parallel: self.parallel(),
            experts: self.experts(),
            checkpoint_bytes: checkpoint_bytes(self.model),
            ration: Default::default(),
        }
    }

    fn capacity(&self, budgets: Budgets, context: usize) -> Capacity {
        let longest = self.options.context.unwrap_or(self.model.maximum_context());
        Capacity {
            budgets,
            arena: self.arena(budgets, context),
            image_host_bytes: self.image_host_bytes(budgets, context),
            growth_bytes: self.host_bytes(longest).saturating_sub(self.host_bytes(context)),
            constraints: self.options.constraints,
        }
    }

    fn image_host_bytes(&self, budgets: Budgets, context: usize) -> u64 {
        let spare_bytes = budgets.card_bytes.map_or(0, |_| self.spare_host_bytes(budgets, context));
        (spare_bytes / IMAGE_SHARE).min(self.model.most_image_load().host_bytes())
    }

    fn spare_host_bytes(&self, budgets: Budgets, context: usize) -> u64 {
        let usable_bytes = budgets.host_bytes - budgets.host_bytes / PAGE_TABLE_SHARE;
        usable_bytes.saturating_sub(self.host_bytes(context))
    }

    /// The budgets under which a chunk of `tokens` has `slots`, beside so many conversations that
    /// fill the context and have a checkpoint each.
    fn budgets_for(
        &self,
        context: usize,
        tokens: usize,
        slots: usize,
        conversations: usize,
    ) -> Budgets {
        let arena = self.arena(Budgets::default(), context);
        let checkpoints_bytes = match conversations {
            1 => arena.planned_checkpoint_bytes(),
            _ => conversations as u64 * arena.checkpoint_bytes,
        };
        let device_bytes = arena.working_bytes(tokens, slots)
            + conversations as u64 * arena.sequence_bytes(context)
            + arena.lent_bytes(checkpoints_bytes + scored_rows_bytes(self.model))
            + arena.lent_bytes(paused_bytes(self.model, tokens.min(self.longest_chunk(context))));
        let card_bytes = self.costs.card_bytes.map(|_| device_bytes);
        let usable_bytes =
            self.host_bytes(context) + if card_bytes.is_some() { 0 } else { device_bytes };
        Budgets { host_bytes: with_page_tables(usable_bytes), card_bytes }
    }

    pub fn minimum(&self, context: usize) -> Budgets {
        self.budgets_for(context, MINIMUM_CHUNK_TOKENS, self.costs.minimum_slots, 1)
    }

    /// More than this would go unused, beside a card whose budget is `card_bytes`.
    pub fn maximum(&self, context: usize, card_bytes: Option<u64>) -> Budgets {
        let arena = self.arena(Budgets::default(), context);
        let most = self.budgets_for(context, usize::MAX, arena.most_slots(), arena.sequences());
        let cache_bytes =
            self.most_host_slots(context, card_bytes) as u64 * self.costs.host_slot_bytes;
        let images = self.model.most_image_load();
        let (image_bytes, image_card_bytes) = match self.costs.card_bytes {
            None => (arena.image_bytes(images), 0),
            Some(_) => (IMAGE_SHARE * images.host_bytes(), arena.image_bytes(images)),
        };
        let host_bytes = most.host_bytes + with_page_tables(cache_bytes + image_bytes);
        Budgets { host_bytes, card_bytes: most.card_bytes.map(|bytes| bytes + image_card_bytes) }
    }

    /// The experts that the host keeps for a card: as many as the rest of its budget holds.
    pub fn host_slots(&self, budgets: Budgets, context: usize) -> usize {
        let spare_bytes =
            self.spare_host_bytes(budgets, context) - self.image_host_bytes(budgets, context);
        let slots = spare_bytes.checked_div(self.costs.host_slot_bytes).unwrap_or(0);
        (slots as usize).min(self.most_host_slots(context, budgets.card_bytes))
    }

    /// A card that always has room for every expert needs no second copy of them.
    fn most_host_slots(&self, context: usize, card_bytes: Option<u64>) -> usize {
        let resident = self.budgets_for(context, usize::MAX, self.experts(), 1);
        if card_bytes < resident.card_bytes { self.experts() } else { 0 }
    }

    fn budgets(&self, machine: Machine, context: usize) -> Budgets {
        let options = self.options;
        let longest = options.context.unwrap_or(self.model.maximum_context());
        let share = |percent: u64| machine.free_bytes / 100 * percent;
        let card_bytes = self.costs.card_bytes.map(|free_bytes| {
            let automatic = free_bytes / 100 * STRETCHED_PERCENT;
            options.gpu_memory.map_or(automatic, |size| size.bytes_of(free_bytes))
        });
        let automatic = share(AUTOMATIC_PERCENT)
            .max(self.minimum(context).host_bytes.min(share(STRETCHED_PERCENT)))
            .min(self.maximum(longest, card_bytes).host_bytes);
        let bytes = |size: Size| size.bytes_of(machine.total_bytes);
        let limit = options.memory_limit.map(|size| bytes(size).min(machine.total_bytes));
        let host_bytes = options.memory.map(bytes).or(limit).unwrap_or(automatic);
        Budgets { host_bytes: host_bytes.min(self.working_set_budget(context)), card_bytes }
    }

    /// The budget under which a GPU that shares the host's memory fills its working set.
    fn working_set_budget(&self, context: usize) -> u64 {
        self.costs.working_set_bytes.map_or(u64::MAX, |device_bytes| {
            let usable_bytes = self.host_bytes(context) + device_bytes;
            usable_bytes + usable_bytes / PAGE_TABLE_SHARE
        })
    }

    /// The longest context, in doublings from `shortest`, that leaves the cache half of its room.
    /// It also leaves room for a checkpoint that the minimum does not count, if `shortest` does.
    fn automatic_context(&self, budgets: Budgets, shortest: usize) -> usize {
        let spare = |context: usize| {
            let minimum = self.minimum(context);
            let host_spare = budgets.host_bytes.checked_sub(minimum.host_bytes)?;
            budgets
                .card_bytes
                .zip(minimum.card_bytes)
                .map_or(Some(host_spare), |(has, needs)| has.checked_sub(needs))
        };
        let (longest, arena) = (self.model.maximum_context(), self.arena(budgets, shortest));
        let least = self.arena(Budgets::default(), shortest);
        let uncounted = arena.planned_checkpoint_bytes() - least.planned_checkpoint_bytes();
        let kept = (spare(shortest).unwrap_or(0) / 2).max(arena.lent_bytes(uncounted));
        let doublings = (1..usize::BITS / 2).map(|power| longest.min(shortest << power));
        doublings
            .take_while(|&context| spare(context).is_some_and(|spare| spare >= kept))
            .last()
            .unwrap_or(shortest)
    }

    fn check(&self, budgets: Budgets, context: usize) -> Result<()> {
        let options = self.options;
        let on_card = budgets.card_bytes < self.minimum(context).card_bytes;
        let pick = |budgets: Budgets| {
            if on_card { budgets.card_bytes.unwrap_or(0) } else { budgets.host_bytes }
        };
        let needed = |context| Bytes(pick(self.minimum(context))).rounded_up();
        if pick(budgets) >= pick(self.minimum(context)) {
            return Ok(());
        }
        if let Some(bytes) = self.costs.working_set_bytes
            && self.working_set_budget(context) < self.minimum(context).host_bytes
        {
            let message = format!(
                "this GPU can use {} of the memory, which is too little for this model at {context} tokens of context.",
                Bytes(bytes)
            );
            let fixes = [Fix::Lower(Setting::Context), Fix::set(Setting::Backend, "cpu")];
            return Err(Error::new(ErrorKind::Budget, message).fixed_by(fixes));
        }
        let (setting, given) = if on_card {
            (Setting::GpuMemory, options.gpu_memory)
        } else if options.memory.is_none() && options.memory_limit.is_some() {
            (Setting::MemoryLimit, options.memory_limit)
        } else {
            (Setting::Memory, options.memory)
        };
        let budget = Bytes(pick(budgets));
        let cause = format!("is too small for this model at {context} tokens of context.");
        let error = match given {
            Some(_) => Error::about(setting, ErrorKind::Budget, format!("{budget} {cause}")),
            None => Error::new(
                ErrorKind::Budget,
                format!("the free memory, of which {budget} can be used, {cause} Free more and"),
            ),
        };
        let shorter = [4096, 512]
            .into_iter()
            .filter(|&shorter| shorter >= options.least_context)
            .find(|&shorter| shorter < context && needed(shorter) != needed(context));
        let shorter = shorter
            .map(|tokens| Fix::ShorterContext { tokens, budget: needed(tokens).to_string() });
        Err(error.fixed_by([Fix::set(setting, needed(context))]).fixed_by(shorter))
    }

    /// A pure function of the planner and the machine.
    pub fn plan(&self, machine: Machine) -> Result<Capacity> {
        if !(1..=MOST_PARALLEL).contains(&self.parallel()) {
            let message = format!("{} is out of range. Use 1 to {MOST_PARALLEL}.", self.parallel());
            return Err(Error::about(Setting::Parallel, ErrorKind::Request, message));
        }
        let (options, longest) = (self.options, self.model.maximum_context());
        let shortest = SHORTEST_AUTOMATIC_CONTEXT.min(longest).max(options.least_context);
        let least = options.context.unwrap_or(shortest);
        if !(1..=longest).contains(&least) {
            let message = format!("{least} is out of range for this model. Use 1 to {longest}.");
            return Err(Error::about(Setting::Context, ErrorKind::Request, message));
        }
        let budgets = self.budgets(machine, least);
        self.check(budgets, least)?;
        let context = options.context.unwrap_or_else(|| self.automatic_context(budgets, least));
        Ok(self.capacity(budgets, context))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Plans a tiny model as if it had these dense weights and 96 GiB of experts, on an idle Mac.
    /// Gives the GPU's bytes.
    fn plan(mac: (u64, u64), dense_bytes: u64, memory: Option<Size>) -> Result<u64> {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/models/qwen35/q8_0.gguf");
        let (model, options) = (Model::open(path)?, Options { memory, ..Options::default() });
        let device = crate::device::find(crate::Backend::Cpu, &options)?;
        let costs = Costs {
            working_set_bytes: Some(mac.1),
            dense_bytes,
            slot_bytes: 4096 * MIB,
            minimum_slots: 1,
            ..device.costs(model.network().manifest())?
        };
        let machine = Machine { total_bytes: mac.0, free_bytes: mac.0 / 10 * 9 };
        Ok(Planner { model: &model, options: &options, costs }.plan(machine)?.arena.bytes)
    }

    #[test]
    fn a_gpu_that_shares_the_memory_stays_in_its_working_set() {
        // Memory, and `recommendedMaxWorkingSetSize`, from llama.cpp's logs in llamafile's issue 42,
        // llama-cpp-python's 687 and Ollama's 434. In the last, a command buffer failed beyond it.
        for mac in [(8192, 5461), (16_384, 10_922), (32_768, 21_845)] {
            let mac @ (total_bytes, working_set_bytes) = (mac.0 * MIB, mac.1 * MIB);
            let bytes = plan(mac, 1000 * MIB, Some(Size::Bytes(total_bytes))).unwrap();
            assert!((working_set_bytes - MIB..=working_set_bytes).contains(&bytes), "{bytes}");
            assert!(plan(mac, 1000 * MIB, None).unwrap() <= working_set_bytes);
            // This would fit in the free memory.
            let error = plan(mac, working_set_bytes - 4000 * MIB, None).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Budget
                    && error.fixes().contains(&Fix::set(Setting::Backend, "cpu"))
            );
        }
    }
}
