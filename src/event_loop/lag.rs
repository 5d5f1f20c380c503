//! How long the current event may have waited for the worker.
//!
//! The kernel does not say when a descriptor became ready, but it was after the last poll that
//! would have reported it and did not. A poll that went to sleep is such a poll until it wakes.
//! No poll sees a connection before it is accepted, so its first input has its listener's wait.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use super::clock::{self, MS, US};
use super::monitor;
use super::poll::Outcome;
use crate::nginx::{Connection, Cycle, Global, Msec, before, host};

#[derive(Clone, Copy)]
struct Accept {
    time: Msec,
    waiting_since: u64,
}

struct Lag {
    current: Cell<u64>,
    /// The first accept since the last poll, and the first between the two before.
    accepting: Cell<Option<Accept>>,
    accepted: Cell<Option<Accept>>,
    /// When the kernel last had nothing unreported.
    emptied: Cell<u64>,
    /// The times and sizes of the polls since then, each cut short by its list.
    cut_short: RefCell<VecDeque<(u64, usize)>>,
}

static LAG: Global<Lag> = Global(Lag {
    current: Cell::new(0),
    accepting: Cell::new(None),
    accepted: Cell::new(None),
    emptied: Cell::new(0),
    cut_short: RefCell::new(VecDeque::new()),
});

pub fn start() {
    LAG.emptied.set(clock::last());
    LAG.current.set(clock::last());
    LAG.cut_short.borrow_mut().clear();
}

/// In milliseconds, up to the start of the running handler.
pub fn current() -> Msec {
    (monitor::handler_since().map_or(0, |start| start.saturating_sub(LAG.current.get())) / MS)
        as Msec
}

/// For the handlers that run next, and for the events that they post. Returns the old time.
#[inline(always)]
pub fn set_waiting_since(time: u64) -> u64 {
    LAG.current.replace(time)
}

/// Takes note that a listener's handler is about to run.
pub fn note_accept() {
    let this = Accept { time: host().now(), waiting_since: LAG.current.get() };
    LAG.accepting.set(LAG.accepting.get().or(Some(this)));
}

/// When input on this connection can have come, given when the rest of the last poll's can have.
#[inline(always)]
pub fn waiting_since(connection: Connection, others: u64) -> u64 {
    match LAG.accepted.get() {
        Some(accept)
            if connection.is_accepted() && !before(connection.start_time(), accept.time) =>
        {
            accept.waiting_since.min(others)
        }
        _ => others,
    }
}

/// Takes note of a poll that has just returned, and gives the earliest time at which what it
/// reports can have come.
#[inline(always)]
pub fn polled(cycle: Cycle, outcome: Outcome, reports: usize, timeout: Msec, took: u64) -> u64 {
    let now = clock::last();
    let slept = timeout != 0 && took > MS + 2 * US * reports as u64;
    LAG.accepted.set(LAG.accepting.take().filter(|_| !slept));
    if slept {
        // After SIGCONT the poll fails, and input may have waited for all of its length.
        LAG.emptied.set(if outcome == Outcome::Interrupted { now - took } else { now });
    }
    let since = LAG.emptied.get();
    match outcome {
        Outcome::Interrupted => {}
        Outcome::CutShort => note_cut_short(cycle, now, reports),
        Outcome::Complete | Outcome::TimedOut => {
            LAG.emptied.set(now);
            LAG.cut_short.borrow_mut().clear();
        }
    }
    set_waiting_since(since);
    since
}

/// The ready list is first in, first out, and holds each connection at most once. So whatever
/// was in it at one poll is out once as many as are open have been reported.
#[inline(never)]
fn note_cut_short(cycle: Cycle, now: u64, reports: usize) {
    let mut polls = LAG.cut_short.borrow_mut();
    polls.push_back((now, reports));
    let mut reported: usize = polls.iter().map(|poll| poll.1).sum();
    while reported >= cycle.open_connections() {
        let Some((time, count)) = polls.pop_front() else { break };
        LAG.emptied.set(time);
        reported -= count;
    }
}
