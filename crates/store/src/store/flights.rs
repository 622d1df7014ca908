//! Starting experts' reads, and landing them.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::{Landing, Store};
use crate::Error;
use crate::layout::Key;
use crate::lease::Place;
use crate::reader::Request;

/// Experts being read at once: a decoded token's whole layer, and enough to keep a disk busy
/// between two polls in prefill.
pub(super) const FLIGHTS: usize = 32;

/// An expert on its way in.
pub(super) struct Flight {
    pub key: Key,
    place: Place,
    open_reads: usize,
    error: Option<Error>,
    /// Whether the current layer waits for it, as opposed to a guess.
    pub demanded: bool,
}

impl Store {
    pub(super) fn is_reading(&self) -> bool {
        self.in_flight(|_| true) > 0
    }

    pub(super) fn in_flight(&self, counts: impl Fn(&Flight) -> bool) -> usize {
        self.flights.iter().flatten().filter(|flight| counts(flight)).count()
    }

    pub(super) fn start_reads(&mut self) {
        while let Some(&key) = self.unread.front()
            && self.start(key, true)
        {
            self.unread.pop_front();
        }
        while let Some(&key) = self.guesses.front()
            && self.unread.is_empty()
            && (self.cache.slot_of(key).is_some() || self.start(key, false))
        {
            self.guesses.pop_front();
        }
        if !self.requests.is_empty() {
            // SAFETY: each destination lies in a buffer that was free and that its flight now
            // pins, at an aligned offset; the flight ends only when its reads have completed.
            unsafe { self.reader.submit(&self.requests) };
            self.requests.clear();
        }
    }

    /// Queues an expert's reads, unless it has to wait for a slot, a buffer or a flight.
    fn start(&mut self, key: Key, demanded: bool) -> bool {
        let Some(ticket) = self.flights.iter().position(Option::is_none) else { return false };
        let Some((slot, buffer)) = self.vacancy(demanded) else { return false };
        let place = Place { slot, buffer: Some(buffer) };
        self.buffers.pin(place);
        self.cache.assign(slot, key);
        self.used_slots = self.used_slots.max(slot + 1);
        self.guessed[slot] = !demanded;
        self.reads += 1;
        let placement = self.layout.placement(key);
        let start = self.buffers.start(buffer);
        self.requests.extend(placement.reads().iter().map(|&read| {
            self.disks.route(Request { read, destination: start.wrapping_add(read.at), ticket })
        }));
        let open_reads = placement.reads().len();
        self.flights[ticket] = Some(Flight { key, place, open_reads, error: None, demanded });
        true
    }

    /// A slot to evict, and a buffer to read into. Only a demand may displace a guess.
    fn vacancy(&self, demanded: bool) -> Option<(usize, usize)> {
        let free = |slot| self.buffers.slot_pins.is_free(slot);
        let spare = self.cache.victim(|slot| !self.guessed[slot] && free(slot));
        let slot = spare.or_else(|| demanded.then(|| self.cache.victim(free))?)?;
        let buffer = match self.landing {
            Landing::InSlots => slot,
            Landing::Staged { buffers } => {
                (0..buffers).find(|&buffer| self.buffers.buffer_pins.is_free(buffer))?
            }
        };
        Some((slot, buffer))
    }

    /// Waits for every read in flight.
    pub(super) fn settle(&mut self) {
        while self.is_reading() {
            self.collect(true);
        }
    }

    pub(super) fn collect(&mut self, wait: bool) {
        let start = wait.then(Instant::now);
        self.reader.collect(wait, &mut self.completions);
        self.waited += start.map_or(Duration::ZERO, |start| start.elapsed());
        let mut completions = std::mem::take(&mut self.completions);
        for (ticket, result) in completions.drain(..) {
            let ticket = self.disks.complete(ticket);
            let flight = self.flights[ticket].as_mut().expect("a read belongs to a flight");
            flight.open_reads -= 1;
            flight.error = flight.error.take().or(result.err());
            if let Some(flight) = self.flights[ticket].take_if(|flight| flight.open_reads == 0) {
                self.land(flight);
            }
        }
        self.completions = completions;
    }

    fn land(&mut self, flight: Flight) {
        match flight.error {
            None if flight.demanded => self.ready.push_back((flight.key, flight.place)),
            None => self.discard(flight.place),
            Some(error) => {
                self.cache.clear(flight.place.slot);
                self.buffers.unpin(flight.place);
                if flight.demanded {
                    self.error = Some(error);
                }
            }
        }
    }

    pub(super) fn discard(&mut self, place: Place) {
        if self.landing != Landing::InSlots && place.buffer.is_some() {
            self.cache.clear(place.slot);
        }
        self.buffers.unpin(place);
    }
}
