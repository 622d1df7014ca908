//! Responses that later requests refer to. They are in memory only, and the least recently used go
//! first.
//!
//! Outputs and conversations have a shelf each. A client that refers to items sends its whole
//! history every time, and those copies must not push out the outputs that it needs.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;
use spillway_engine::{Message, Role};

use crate::failure::{Failure, Kind, Result};
use crate::limits::{self, Pool, Share};
use crate::reply::{Outcome, with_field};
use crate::weight::Weight;

/// An entry's id, its place on the shelf and the allocator's share.
const ENTRY_BYTES: usize = 256;
const ID_BYTES: usize = 32;

#[derive(Clone, Default)]
pub struct Store(Arc<Mutex<Shelves>>);

#[derive(Default)]
struct Shelves {
    outputs: Shelf<Output>,
    conversations: Shelf<Vec<Arc<Stretch>>>,
}

/// A response, as JSON.
struct Output {
    fields: String,
    items: Vec<String>,
}

/// Messages that the conversations which go on from them share.
struct Stretch {
    messages: Vec<Message>,
    _share: Share,
}

struct Shelf<T> {
    pool: Pool,
    /// The most recently used is the last.
    entries: VecDeque<(String, T, Share)>,
}

impl<T> Default for Shelf<T> {
    fn default() -> Self {
        Self { pool: Pool::new(limits::SHELF_BYTES), entries: VecDeque::new() }
    }
}

impl<T> Shelf<T> {
    fn make_room(&mut self, bytes: usize) -> Option<Share> {
        while ENTRY_BYTES + bytes <= self.pool.size() {
            match self.pool.try_take(ENTRY_BYTES + bytes) {
                None => drop(self.entries.pop_front()?),
                share => return share,
            }
        }
        None
    }

    fn add(&mut self, id: &str, value: T, bytes: usize) {
        let entry = self.make_room(bytes).map(|share| (id.into(), value, share));
        self.entries.extend(entry);
    }

    fn remove(&mut self, id: &str) -> Option<(String, T, Share)> {
        self.entries.remove(self.entries.iter().rposition(|entry| entry.0 == id)?)
    }

    fn get(&mut self, id: &str) -> Option<&T> {
        let entry = self.remove(id)?;
        self.entries.push_back(entry);
        self.entries.back().map(|entry| &entry.1)
    }
}

impl Shelves {
    fn stretch(&mut self, messages: Vec<Message>) -> Option<Arc<Stretch>> {
        let mut weight = Weight::default();
        messages.iter().for_each(|message| weight.add_message(message));
        // Images stay in their own pool. At this rate, a shelf holds only its part of that.
        let images = messages.iter().flat_map(|message| &message.images);
        let image_bytes: usize = images.map(|(_, image)| image.file_bytes()).sum();
        let charge_bytes = image_bytes / (limits::STORED_IMAGE_BYTES / limits::SHELF_BYTES);
        let bytes = weight.held_bytes() + size_of_val(&*messages) + charge_bytes;
        Some(Arc::new(Stretch { _share: self.conversations.make_room(bytes)?, messages }))
    }
}

impl Store {
    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The record of a response that goes on from `previous`.
    pub fn follow(&self, previous: Option<&str>) -> Result<Record> {
        let stretches = previous.map(|id| {
            let stretches = self.shelves().conversations.get(stem(id)).cloned();
            stretches.ok_or_else(|| missing(Kind::NoPrevious, "previous response", id))
        });
        let stretches = Some(stretches.transpose()?.unwrap_or_default());
        Ok(Record { store: self.clone(), stretches, input: Vec::new() })
    }

    pub fn response(&self, id: &str) -> Result<String> {
        let mut shelves = self.shelves();
        let output = shelves.outputs.get(stem(id));
        let Output { fields, items } =
            output.ok_or_else(|| missing(Kind::NotFound, "response", id))?;
        Ok(with_field(fields, "output", format_args!("[{}]", items.join(","))))
    }

    /// An item's id is a prefix, its response's id and its index.
    pub fn item(&self, id: &str) -> Result<String> {
        let find = || {
            let (response, index) = id.split_once('_')?.1.split_at_checked(ID_BYTES)?;
            self.shelves().outputs.get(response)?.items.get(index.parse::<usize>().ok()?).cloned()
        };
        find().ok_or_else(|| missing(Kind::NotFound, "item", id))
    }

    /// Conversations that have gone on from it keep their messages.
    pub fn delete(&self, id: &str) -> Result<()> {
        let mut shelves = self.shelves();
        let had_conversation = shelves.conversations.remove(stem(id)).is_some();
        let was_there = shelves.outputs.remove(stem(id)).is_some() || had_conversation;
        if was_there { Ok(()) } else { Err(missing(Kind::NotFound, "response", id)) }
    }

    /// Gives the memory for images back to requests that need it.
    pub fn drop_images(&self) {
        let is_text =
            |stretch: &Arc<Stretch>| stretch.messages.iter().all(|it| it.images.is_empty());
        self.shelves().conversations.entries.retain(|entry| entry.1.iter().all(is_text));
    }
}

fn stem(id: &str) -> &str {
    id.strip_prefix("resp_").unwrap_or_default()
}

fn missing(kind: Kind, what: &str, id: &str) -> Failure {
    let id = &id[..id.floor_char_boundary(100)];
    let message = format!(
        "{what} with id '{id}' not found: it was not stored, or was deleted, or was dropped for \
        newer ones or by a restart. Send the whole conversation in `input`, with `store: false`."
    );
    Failure::new(kind, message)
}

/// A response on its way into the store.
pub struct Record {
    store: Store,
    /// None once the conversation has found no room.
    stretches: Option<Vec<Arc<Stretch>>>,
    /// The request's own messages, without its instructions.
    pub input: Vec<Message>,
}

impl Record {
    /// The conversation before the request.
    pub fn earlier(&self) -> Vec<Message> {
        self.stretches.iter().flatten().flat_map(|stretch| &stretch.messages).cloned().collect()
    }

    /// This waits until the request is accepted, so that one which is refused pushes nothing out.
    pub fn keep_input(&mut self) {
        let input = take(&mut self.input);
        self.add(input);
    }

    pub fn keep(mut self, id: &str, outcome: &Outcome, fields: &Value, items: &[String]) {
        let mut answer = Message::new(Role::Assistant, &outcome.text);
        answer.reasoning = Some(outcome.reasoning.clone()).filter(|text| !text.is_empty());
        answer.tool_calls.clone_from(&outcome.calls);
        if !items.is_empty() {
            self.add(vec![answer]);
        }
        let mut shelves = self.store.shelves();
        if let Some(stretches) = self.stretches {
            let bytes = stretches.capacity() * size_of::<Arc<Stretch>>();
            shelves.conversations.add(id, stretches, bytes);
        }
        let output = Output { fields: fields.to_string(), items: items.to_vec() };
        let item_bytes: usize = items.iter().map(|item| size_of::<String>() + item.len()).sum();
        let bytes = output.fields.capacity() + item_bytes;
        shelves.outputs.add(id, output, bytes);
    }

    fn add(&mut self, messages: Vec<Message>) {
        self.stretches = self.stretches.take().and_then(|mut stretches| {
            stretches.push(self.store.shelves().stretch(messages)?);
            Some(stretches)
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::outcome;

    fn id(number: usize) -> String {
        format!("{number:032x}")
    }

    fn answer(store: &Store, number: usize, previous: Option<usize>, input_bytes: usize) {
        let previous = previous.map(|number| format!("resp_{}", id(number)));
        let mut record = store.follow(previous.as_deref()).unwrap();
        record.input = vec![Message::new(Role::User, "x".repeat(input_bytes))];
        record.keep_input();
        record.keep(&id(number), &outcome(), &json!({"id": number}), &[format!("[{number}]")]);
    }

    fn messages(store: &Store, number: usize) -> Result<usize> {
        Ok(store.follow(Some(&format!("resp_{}", id(number))))?.earlier().len())
    }

    #[test]
    fn a_long_chain_is_held_once_and_leaves_room_for_an_idle_one() {
        let store = &Store::default();
        answer(store, 0, None, 100_000);
        answer(store, 1, None, 100_000);
        (2..200).for_each(|number| answer(store, number, Some(number - 1), 5000));
        store.delete(&format!("resp_{}", id(5))).unwrap();
        assert_eq!(messages(store, 5).unwrap_err().kind, Kind::NoPrevious);
        assert_eq!([0, 6, 199].map(|number| messages(store, number).unwrap()), [2, 12, 398]);
    }

    #[test]
    fn whole_histories_push_out_unused_conversations_and_no_outputs() {
        let store = &Store::default();
        for number in 0..20 {
            answer(store, number, None, limits::SHELF_BYTES / 5);
            assert!(messages(store, 0).is_ok());
        }
        answer(store, 20, None, limits::SHELF_BYTES);
        let kept: Vec<_> = (0..=20).filter(|&number| messages(store, number).is_ok()).collect();
        assert_eq!(kept, [0, 17, 18, 19]);
        for number in 0..=20 {
            assert_eq!(store.item(&format!("msg_{}0", id(number))).unwrap(), format!("[{number}]"));
        }
        assert!(store.item(&format!("msg_{}1", id(0))).is_err());
    }
}
