//! Under `--with-debug`, a record of every armed timer, kept outside the events.
//!
//! It is what lets the store notice an event that was freed, zeroed or copied while armed, name
//! the handler that it had, and rebuild itself without it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::mistakes::Mistake;
use crate::nginx::{ConnectionTable, Event, Msec};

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
    connections: ConnectionTable,
    /// The connections' own events, which are most and busiest: read, then write, by index.
    own: Vec<Option<Entry>>,
    /// All others, by address.
    others: BTreeMap<usize, Entry>,
    order: u64,
}

impl Ledger {
    pub const fn new() -> Ledger {
        Ledger {
            connections: ConnectionTable::EMPTY,
            own: Vec::new(),
            others: BTreeMap::new(),
            order: 0,
        }
    }

    pub fn set_connections(&mut self, connections: ConnectionTable) {
        let entries = self.take_all();
        self.connections = connections;
        entries.iter().for_each(|entry| self.put(*entry));
    }

    pub fn record(&mut self, event: Event, immediate: bool) {
        self.order += 1;
        self.put(Entry {
            event,
            handler: event.handler(),
            immediate,
            key: event.timer().key(),
            spare_bits: event.spare_bits(),
            order: self.order,
        });
    }

    pub fn get(&self, event: Event) -> Option<Entry> {
        match self.connections.position_of(event) {
            Some(position) => *self.own.get(position)?,
            None => self.others.get(&event.address()).copied(),
        }
    }

    pub fn remove(&mut self, event: Event) -> Option<Entry> {
        match self.connections.position_of(event) {
            Some(position) => self.own.get_mut(position)?.take(),
            None => self.others.remove(&event.address()),
        }
    }

    pub fn first_in(&self, addresses: Range<usize>) -> Option<Entry> {
        self.others.range(addresses).next().map(|(_, entry)| *entry)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.own.iter().flatten().chain(self.others.values())
    }

    /// Empties the ledger, and returns its entries in arming order.
    pub fn take_all(&mut self) -> Vec<Entry> {
        let mut entries: Vec<Entry> = self.entries().copied().collect();
        self.own.clear();
        self.others.clear();
        entries.sort_by_key(|entry| entry.order);
        entries
    }

    fn put(&mut self, entry: Entry) {
        if let Some(position) = self.connections.position_of(entry.event) {
            if self.own.len() <= position {
                self.own.resize(position + 1, None);
            }
            self.own[position] = Some(entry);
        } else {
            self.others.insert(entry.event.address(), entry);
        }
    }
}
