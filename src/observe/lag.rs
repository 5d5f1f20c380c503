//! How long each connection has waited for the worker: `$evcore_loop_lag`.
//!
//! A wait runs from the moment that input came to the start of its handler. The kernel does not
//! say when a descriptor became ready, but it was between the poll that reported it and the one
//! before. Where that is too vague, or the connection was in the accept queue, the socket is asked
//! how old its data is. That costs a system call, so nothing is kept until somebody wants it.

use std::cell::{Cell, RefCell};

use bytemuck::Zeroable;

use super::MS;
use crate::nginx::{ConnectionTable, Cycle, host};

/// Polls that are closer together than this say well enough when input came.
const CLOSE_ENOUGH: u64 = 3 * MS;

/// Between which times input came.
#[derive(Clone, Copy)]
pub struct Window {
    pub since: u64,
    pub reported: u64,
    /// Whether the poll could sleep, so that the input most likely came just as it was reported.
    pub was_awaited: bool,
}

#[derive(Clone, Copy, Zeroable)]
struct Waits {
    /// One more than the number of the connection that these are of.
    number: u64,
    total: u64,
    /// What `total` was before the current request.
    before_request: u64,
    /// The connection's count of requests as its last input was handled.
    requests: u64,
    /// Up to when waiting has been counted, or the connection was being served.
    counted_until: u64,
}

pub struct Lag {
    table: Cell<ConnectionTable>,
    is_wanted: Cell<bool>,
    waits: RefCell<Vec<Waits>>,
    /// How late the last timer was, for work that belongs to no connection.
    lateness: Cell<u64>,
}

impl Lag {
    pub const fn new() -> Lag {
        Lag {
            table: Cell::new(ConnectionTable::EMPTY),
            is_wanted: Cell::new(false),
            waits: RefCell::new(Vec::new()),
            lateness: Cell::new(0),
        }
    }

    pub fn start(&self, cycle: Cycle, is_wanted: bool) {
        self.table.set(cycle.connections());
        self.is_wanted.set(is_wanted);
        self.waits.replace(bytemuck::zeroed_vec(cycle.connections().len()));
        // The kernel begins to note when datagrams come once it has been asked.
        for listener in cycle
            .watched_listeners()
            .flatten()
            .filter(|listener| is_wanted && listener.is_datagram())
        {
            listener.connection().input_age();
        }
    }

    /// For input on connection `index`, which works for `session`, whose handler begins `now`.
    #[inline]
    pub fn note_input(&self, session: usize, index: usize, window: Window, now: u64) {
        if self.is_wanted.get() {
            self.count_input(session, index, window, now);
        }
    }

    /// For a connection that the handler which began at `began` has accepted, and may have read.
    #[inline]
    pub fn note_accept(&self, index: usize, began: u64) {
        if self.is_wanted.get() && self.table.get().get(index).fd() != -1 {
            self.with_waits(index, began, |_| ());
        }
    }

    #[inline]
    pub fn note_timer(&self, session: Option<u32>, lateness: u64) {
        self.lateness.set(lateness);
        if let Some(session) = session.filter(|_| self.is_wanted.get()) {
            self.waits.borrow_mut()[session as usize].total += lateness;
        }
    }

    #[inline]
    pub fn note_served(&self, session: usize, now: u64) {
        if self.is_wanted.get() {
            self.waits.borrow_mut()[session].counted_until = now;
        }
    }

    /// In nanoseconds, up to the start of the running handler, which was at `began`.
    pub fn read(&self, index: Option<usize>, in_all: bool, began: u64) -> u64 {
        self.is_wanted.set(true);
        let read = |waits: &mut Waits| waits.total - if in_all { 0 } else { waits.before_request };
        index.map_or(self.lateness.get(), |index| self.with_waits(index, began, read))
    }

    #[inline(never)]
    fn count_input(&self, session: usize, index: usize, window: Window, now: u64) {
        let connection = self.table.get().get(index);
        self.with_waits(session, now, |waits| {
            if session == index
                && (connection.is_idle() || waits.requests != connection.requests())
                && waits.counted_until != now
            {
                (waits.before_request, waits.requests) = (waits.total, connection.requests());
            }
            let came = match window.reported - window.since {
                ..CLOSE_ENOUGH => window.reported,
                _ => self.time_of_input(index).unwrap_or(if window.was_awaited {
                    window.reported
                } else {
                    window.since
                }),
            };
            waits.total += now
                .saturating_sub(came.clamp(window.since, window.reported).max(waits.counted_until));
            waits.counted_until = now;
        });
    }

    /// A connection that is met for the first time has waited since its data came.
    fn with_waits<T>(&self, index: usize, now: u64, visit: impl FnOnce(&mut Waits) -> T) -> T {
        let (connection, waits) =
            (self.table.get().get(index), &mut self.waits.borrow_mut()[index]);
        if waits.number != connection.number() + 1 {
            let total = self.time_of_input(index).map_or(0, |came| now.saturating_sub(came));
            *waits = Waits {
                number: connection.number() + 1,
                total,
                counted_until: now,
                ..Waits::zeroed()
            };
        }
        visit(waits)
    }

    fn time_of_input(&self, index: usize) -> Option<u64> {
        let age = self.table.get().get(index).input_age()?;
        Some(host().event_loop().monotonic_ns().saturating_sub(age.as_nanos() as u64))
    }
}
