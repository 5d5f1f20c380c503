//! Under `--with-debug`, a record of every armed timer, kept outside the events.
//!
//! It is what lets the store notice an event that was freed, zeroed or copied while armed, name
//! the handler that it had, and rebuild itself without it.

use std::num::NonZeroU32;
use std::ops::Range;

use slab::Slab;

use super::mistakes::Mistake;
use super::shadow::Shadow;
use crate::nginx::{Event, Msec};

#[derive(Clone, Copy)]
pub struct Entry {
    pub event: Event,
    pub handler: usize,
    pub immediate: bool,
    key: Msec,
    spare_bits: u8,
    order: u64,
}

impl Entry {
    /// What has happened to the event, if it is not as arming left it.
    #[inline(always)]
    pub fn damage(&self) -> Option<Mistake> {
        let (event, node) = (self.event, self.event.timer());
        if !node.has_links() {
            Some(Mistake::Zeroed)
        } else if node.key() != self.key || event.spare_bits() != self.spare_bits {
            Some(Mistake::Freed)
        } else {
            None
        }
    }
}

pub struct Ledger {
    entries: Slab<Entry>,
    /// By an event's address: its place in `entries`, counted from 1.
    places: Shadow,
    order: u64,
}

impl Ledger {
    pub const fn new() -> Ledger {
        Ledger { entries: Slab::new(), places: Shadow::new(), order: 0 }
    }

    /// Any entry in the event's place must have been removed.
    #[inline(always)]
    pub fn record(&mut self, event: Event, immediate: bool) {
        self.order += 1;
        let place = self.entries.insert(Entry {
            event,
            handler: event.handler(),
            immediate,
            key: event.timer().key(),
            spare_bits: event.spare_bits(),
            order: self.order,
        });
        *self.places.cell(event.address()) = NonZeroU32::new(place as u32 + 1);
    }

    pub fn get(&self, event: Event) -> Option<Entry> {
        self.first_in(event.address()..event.address() + 1)
    }

    /// Removes the entry of this event, or of one that overlaps it, if it passes the test.
    #[inline(always)]
    pub fn remove_if(&mut self, event: Event, test: impl FnOnce(&Entry) -> bool) -> Option<Entry> {
        let cell = self.places.cell(event.address());
        let place = cell.take_if(|place| test(&self.entries[index(*place)]))?;
        Some(self.entries.remove(index(place)))
    }

    #[inline(always)]
    pub fn remove(&mut self, event: Event) -> Option<Entry> {
        self.remove_if(event, |_| true)
    }

    pub fn first_in(&self, addresses: Range<usize>) -> Option<Entry> {
        let mut entries = self.places.within(addresses.clone()).map(|at| self.entries[index(at)]);
        entries.find(|entry| addresses.contains(&entry.event.address()))
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().map(|(_, entry)| entry)
    }

    /// Empties the ledger, and returns its entries in arming order.
    pub fn take_all(&mut self) -> Vec<Entry> {
        let mut entries: Vec<Entry> = self.entries.drain().collect();
        entries.iter().for_each(|entry| *self.places.cell(entry.event.address()) = None);
        entries.sort_by_key(|entry| entry.order);
        entries
    }
}

#[inline(always)]
fn index(place: NonZeroU32) -> usize {
    place.get() as usize - 1
}
