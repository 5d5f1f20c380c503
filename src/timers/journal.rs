//! The timers that the running handler has armed.
//!
//! A timer must run its whole delay from the moment of its arming, but nginx's clock is as old as
//! the running handler, and reading the true one costs several times what arming does. So arming
//! only writes a line here. The next reading of the clock, which the worker makes after every
//! handler, is no earlier than those armings; if it shows that time has passed, their timers move.
//!
//! That leaves a timer late by the rest of its handler. It is harmless for a connection's timeout,
//! whose input could not have been read meanwhile. For other timers it would slow a tick that does
//! its work after it has armed itself, so a handler's first few of those do read the clock.
//!
//! A listed timer may have been cancelled and freed by then, so a line holds only an address.

use std::cell::Cell;

use super::note::{self, Kind, Note};
use super::wheel::NEVER;
use super::{Form, Timers};
use crate::nginx::{Msec, before, host, later};

/// Armings between two readings of the clock, at most.
const LINES: usize = 128;

#[derive(Clone, Copy)]
struct Line {
    address: usize,
    key: Msec,
    delay: Msec,
}

#[repr(C)]
pub struct Journal {
    len: Cell<usize>,
    /// The running handler's last reading of the true clock; long ago if it has made none.
    reading: Cell<Msec>,
    /// How many lines are already known to be right.
    checked: Cell<usize>,
    /// No later line counts from an earlier time than this.
    earliest_start: Cell<Msec>,
    has_overflowed: Cell<bool>,
    /// Whether a line may be that of a listed timer.
    pub has_listed: Cell<bool>,
    lines: [Cell<Line>; LINES],
}

impl Journal {
    pub const fn new() -> Journal {
        Journal {
            len: Cell::new(0),
            reading: Cell::new(0),
            checked: Cell::new(0),
            earliest_start: Cell::new(0),
            has_overflowed: Cell::new(false),
            has_listed: Cell::new(false),
            lines: [const { Cell::new(Line { address: 0, key: 0, delay: 0 }) }; LINES],
        }
    }

    /// False if it is full.
    #[inline]
    pub fn write(&self, address: usize, key: Msec, delay: Msec) -> bool {
        let len = self.len.get();
        let Some(line) = self.lines.get(len) else { return false };
        line.set(Line { address, key, delay });
        self.len.set(len + 1);
        true
    }

    /// For a timer that counts from the reading just made, which has left room.
    pub fn write_checked(&self, address: usize, key: Msec, delay: Msec) {
        self.write(address, key, delay);
        self.checked.set(self.len.get());
    }

    /// Forgets lines that are checked, but that the worker has not been shown.
    pub fn drop_lines(&self) {
        if self.len.replace(0) != 0 {
            self.has_overflowed.set(true);
        }
    }

    /// How far the last reading of the true clock is ahead of nginx's `now`.
    #[inline]
    pub fn lead(&self, now: Msec) -> Msec {
        later(self.reading.get(), now).wrapping_sub(now)
    }

    #[inline]
    pub fn clear(&self, now: Msec) {
        self.len.set(0);
        self.checked.set(0);
        self.reading.set(now.wrapping_sub(NEVER));
        self.earliest_start.set(now);
    }
}

impl Timers {
    /// Closes the journal of a handler that ended at `now`. Shows `visit` the connection and the
    /// direction of each of their own events that it armed, and the time from which that counts.
    /// Returns false, and shows none, if they were too many to remember.
    #[inline]
    pub fn handler_ended(
        &'static self,
        now: Msec,
        mut visit: impl FnMut(usize, bool, Msec),
    ) -> bool {
        self.move_timers_armed_before(now);
        let (connections, is_whole) = (self.connections.get(), !self.journal.has_overflowed.take());
        for line in &self.journal.lines[..if is_whole { self.journal.len.get() } else { 0 }] {
            let Line { address, key, delay } = line.get();
            if let Some((index, is_write)) = connections.locate(address) {
                visit(index, is_write, key.wrapping_sub(delay));
            }
        }
        self.journal.clear(now);
        is_whole
    }

    /// Between handlers: whether a timer has been armed outside any.
    #[inline]
    pub fn has_open_journal(&self) -> bool {
        self.journal.len.get() != 0 && self.is_scheduled.get()
    }

    /// Before the wheels move inside a handler, after which a listed timer might not be found.
    #[inline]
    pub(super) fn check_journal(&'static self) {
        if self.journal.has_listed.take() {
            self.catch_up();
        }
    }

    /// Reads the true clock, if it may be read, and leaves room for a line. Returns the time from
    /// which a timer that is armed now counts.
    pub(super) fn catch_up(&'static self) -> Msec {
        let (journal, cached) = (&self.journal, host().now());
        if !self.is_scheduled.get() {
            journal.clear(cached);
            return cached;
        }
        let now = host().event_loop().monotonic_msec();
        self.move_timers_armed_before(now);
        if journal.len.get() == LINES {
            journal.drop_lines();
        }
        journal.checked.set(journal.len.get());
        journal.reading.set(now);
        journal.earliest_start.set(cached);
        later(cached, now)
    }

    #[inline]
    fn move_timers_armed_before(&'static self, now: Msec) {
        if before(self.journal.earliest_start.get(), now) {
            self.move_unchecked_lines(now);
        }
    }

    #[inline(never)]
    fn move_unchecked_lines(&'static self, now: Msec) {
        let journal = &self.journal;
        for line in &journal.lines[journal.checked.get()..journal.len.get()] {
            let Line { address, key, delay } = line.get();
            let whole = now.wrapping_add(delay);
            if before(key, whole) && self.form.get() == Form::Wheel {
                self.postpone(address, key, whole);
                line.set(Line { address, key: whole, delay });
            }
        }
    }

    /// Moves the timer of the event at `address` from `key`, if it is still there.
    fn postpone(&'static self, address: usize, key: Msec, whole: Msec) {
        let table = self.with_stand_ins.get();
        if let Some((index, is_write)) = table.locate(address) {
            let node = table.event(index, is_write).timer();
            if node.key() == key && Note::of(node).kind == Kind::StandIn {
                node.set_key(whole);
            }
            return;
        }
        // Only timers that are in the journal too can have been listed after it.
        let Some(list) = self.timeouts.ready_list(key) else { return };
        let mut newest = self.timeouts.lists.walk(list, false).take(LINES);
        if let Some(node) =
            newest.find(|node| node.event().address() == address && node.key() == key)
        {
            // SAFETY: it was just found in a list.
            unsafe { node.unlink() };
            node.set_key(whole);
            self.timeouts.insert(node, note::due(node));
        }
    }
}
