//! Stand-ins for connections' timeouts.
//!
//! These are nearly all of nginx's timers, and nearly none of them fires. So they get no list
//! work. Each of a connection's two events has a stand-in here, which is *filed* in a wheel at
//! some time no later than the event's deadline. Cancelling only zeroes the key. Arming only sets
//! it, unless it is earlier than where the stand-in is filed. When a stand-in comes due the store
//! looks at the event, and drops the stand-in, files it again, or fires the timer.
//!
//! The stand-in cannot be in the event, which `ngx_get_connection` zeroes. But the event's note
//! has a copy of where it is filed, so that arming touches nothing else.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::iter::successors;

use bytemuck::Zeroable;

use super::LONG;
use super::wheel::{Lists, WARM_SLOTS, lists_for};
use crate::nginx::{ConnectionTable, Event, Msec};

/// How far down each list events are loaded ahead of their expiry.
const WARM_DEPTH: usize = 32;
/// Set in `previous` when it is the number of a list, of which this stand-in is the first.
const IS_LIST: u32 = 1 << 31;

/// Counts from 1, so that zeroed memory is an empty list or a stand-in that is not filed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StandIn(u32);

#[derive(Zeroable)]
struct Entry {
    next: Cell<u32>,
    previous: Cell<u32>,
    filed: Cell<Msec>,
}

/// Timeouts of different connections that are due together may fire in any order, so a list needs
/// only one end.
pub struct StandIns {
    table: Cell<ConnectionTable>,
    /// The first of each list.
    firsts: Cell<&'static [Cell<u32>]>,
    /// Those of read events, then those of write events.
    entries: Cell<&'static [Entry]>,
    last_removed: Cell<u32>,
}

impl StandIns {
    pub const fn new() -> StandIns {
        StandIns {
            table: Cell::new(ConnectionTable::EMPTY),
            firsts: Cell::new(&[]),
            entries: Cell::new(&[]),
            last_removed: Cell::new(0),
        }
    }

    /// For a wheel in which none is filed. The memory lasts as long as the process, and is touched
    /// only as it is used.
    pub fn prepare(&self, table: ConnectionTable) {
        assert!(
            2 * table.len() < IS_LIST as usize,
            "worker_connections is over a thousand million"
        );
        self.table.set(table);
        if table.len() != 0 && self.entries.get().len() <= 2 * table.len() {
            self.firsts.set(bytemuck::zeroed_vec(lists_for(LONG)).leak());
            self.entries.set(bytemuck::zeroed_vec(2 * table.len() + 1).leak());
        }
    }

    /// Takes all out of an open list, without touching their events.
    pub fn empty(&self, list: usize) {
        while self.pop_newest(list).is_some() {}
    }

    #[inline]
    pub fn of(&self, event: Event) -> Option<StandIn> {
        let table = self.table.get();
        let (index, is_write) = table.locate(event.address())?;
        Some(StandIn((1 + index + if is_write { table.len() } else { 0 }) as u32))
    }

    #[inline]
    pub fn event(&self, stand_in: StandIn) -> Event {
        let (table, place) = (self.table.get(), stand_in.0 as usize - 1);
        let is_write = place >= table.len();
        table.event(if is_write { place - table.len() } else { place }, is_write)
    }

    #[inline]
    pub fn filed(&self, stand_in: StandIn) -> Option<Msec> {
        let entry = &self.entries.get()[stand_in.0 as usize];
        (entry.previous.get() != 0).then(|| entry.filed.get())
    }

    /// For one that is about to be added to the wheel.
    #[inline]
    pub fn set_filed(&self, stand_in: StandIn, time: Msec) {
        self.entries.get()[stand_in.0 as usize].filed.set(time);
    }

    /// Takes it out of its list, if it is in one.
    #[inline]
    pub fn remove(&self, stand_in: StandIn) {
        let (firsts, entries) = (self.firsts.get(), self.entries.get());
        let entry = &entries[stand_in.0 as usize];
        let (previous, next) = (entry.previous.take(), entry.next.get());
        match previous {
            0 => return,
            _ if previous & IS_LIST != 0 => firsts[(previous ^ IS_LIST) as usize].set(next),
            _ => entries[previous as usize].next.set(next),
        }
        // Entry 0 is there to take this write.
        let next = &entries[next as usize];
        next.previous.set(previous);
        self.last_removed.set(stand_in.0);
        if next.previous.get() & IS_LIST != 0 && entry.next.get() != 0 {
            self.event(StandIn(entry.next.get())).prefetch();
        }
    }

    #[inline]
    fn first(&self, list: usize) -> Option<StandIn> {
        Some(StandIn(self.firsts.get()[list].get())).filter(|first| first.0 != 0)
    }

    pub fn in_list(&self, list: usize) -> impl Iterator<Item = StandIn> {
        successors(self.first(list), |&stand_in| self.after(stand_in))
    }

    #[inline]
    fn after(&self, stand_in: StandIn) -> Option<StandIn> {
        Some(StandIn(self.entries.get()[stand_in.0 as usize].next.get())).filter(|next| next.0 != 0)
    }
}

impl Lists for StandIns {
    type Item = StandIn;

    fn open(&self, list: usize) {
        self.firsts.get()[list].set(0);
    }

    #[inline]
    fn is_empty(&self, list: usize) -> bool {
        self.first(list).is_none()
    }

    #[inline]
    fn push_newest(&self, list: usize, stand_in: StandIn) {
        let (firsts, entries) = (self.firsts.get(), self.entries.get());
        let (entry, next) = (&entries[stand_in.0 as usize], firsts[list].replace(stand_in.0));
        entry.next.set(next);
        entry.previous.set(list as u32 | IS_LIST);
        entries[next as usize].previous.set(stand_in.0);
    }

    fn push_oldest(&self, list: usize, stand_in: StandIn) {
        self.push_newest(list, stand_in);
    }

    /// A long list is in no order of addresses, and following it waits for memory at every step.
    /// So where very many are filed for one time, they are taken in the order of the table.
    #[inline]
    fn oldest(&self, list: usize) -> Option<StandIn> {
        let (first, neighbour) = (self.first(list)?, self.last_removed.get() + 1);
        let is_as_old =
            |entry: &Entry| entry.previous.get() != 0 && entry.filed.get() == self.time_of(first);
        Some(if self.entries.get().get(neighbour as usize).is_some_and(is_as_old) {
            StandIn(neighbour)
        } else {
            first
        })
    }

    fn pop_newest(&self, list: usize) -> Option<StandIn> {
        self.first(list).inspect(|&stand_in| self.remove(stand_in))
    }

    fn move_all(&self, from: usize, to: usize) {
        let (firsts, entries) = (self.firsts.get(), self.entries.get());
        firsts[to].set(firsts[from].take());
        entries[firsts[to].get() as usize].previous.set(to as u32 | IS_LIST);
    }

    #[inline]
    fn time_of(&self, stand_in: StandIn) -> Msec {
        self.entries.get()[stand_in.0 as usize].filed.get()
    }

    #[inline(never)]
    fn warm(&self, lists: impl Iterator<Item = usize>) {
        let (firsts, entries) = (self.firsts.get(), self.entries.get());
        let mut walks = [0; WARM_SLOTS];
        let mut count =
            walks.iter_mut().zip(lists).map(|(walk, list)| *walk = firsts[list].get()).count();
        for _ in 0..WARM_DEPTH {
            let mut kept = 0;
            for index in 0..count {
                if let here @ 1.. = walks[index] {
                    self.event(StandIn(here)).prefetch();
                    walks[kept] = entries[here as usize].next.get();
                    kept += 1;
                }
            }
            count = kept;
        }
    }
}
