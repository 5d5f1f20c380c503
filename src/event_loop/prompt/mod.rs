//! `evcore_scheduling prompt`: each timer fires as early as it can without overtaking input that
//! it could be waiting for.
//!
//! *New work* is input on a listener or an idle connection, which is nobody's answer. It waits in
//! the [`backlog`], and is let in a [`slice`] at a time. The rest is *work in progress*, and is
//! all handled at once. Each kind of timer may fire up to its [`horizon`].

mod backlog;
mod dispatch;
mod horizon;
mod intake;
mod listener;
mod slice;

use backlog::{BACKLOG, Entry};
use dispatch::{fire, run_posted, settle};
use horizon::{TIMEOUTS, UNMARKED};
use slice::Slice;

pub use listener::should_yield;

use super::accept_mutex::{self, Attempt};
use super::{lag, nginx, poll, posted, settings};
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{ConnectionTable, Cycle, INFINITE, Msec, host};
use crate::timers::TIMERS;

pub(super) fn start(connections: ConnectionTable) {
    BACKLOG.borrow_mut().reset(connections);
    UNMARKED.reset();
    TIMEOUTS.reset();
    slice::reset();
}

pub(super) fn iterate(cycle: Cycle) {
    dispatch::begin_iteration();

    // Poll, and queue the new work.
    let mut timeout = poll_timeout(cycle);
    let locked = accept_mutex::before_poll(cycle, &mut timeout) == Attempt::Locked;
    let mut list = poll::LIST.take();
    let began = host().now();
    let intake = intake::poll(cycle, &mut list, timeout);
    debug!(EVENT, cycle.log(), "timer delta: {}", host().now().wrapping_sub(began));
    if locked {
        listener::accept_and_unlock(cycle);
    }

    // Work in progress, and the timers that it could have answered.
    dispatch::boundary();
    poll::for_each(&list, cycle.connections(), |ready| {
        lag::set_waiting_since(lag::waiting_since(ready.connection, intake.poll.waiting_since));
        poll::deliver(cycle, ready, dispatch::run_io)
    });
    poll::LIST.set(list);
    lag::set_waiting_since(intake.poll.waiting_since);
    settle(cycle);
    let mut slice = Slice::begin(&intake);
    if let Some(time) = intake.poll.time {
        UNMARKED.advance(time);
    }
    slice.note_unmarked(fire(&UNMARKED));
    settle(cycle);

    // A slice of the new work, and the timeouts that nothing is left to answer.
    if !BACKLOG.borrow().is_empty() {
        admit(cycle, &mut slice);
    }
    slice.end();
    fire(&TIMEOUTS);
    settle(cycle);

    posted::drain_forks(cycle, |event| {
        run_posted(event);
        settle(cycle);
    });
    TIMERS.upkeep();
}

/// Never blocks while a timer is due, or an event is posted or queued.
fn poll_timeout(cycle: Cycle) -> Msec {
    let has_work = !BACKLOG.borrow().is_empty()
        || !nginx().posted_events().is_empty()
        || !nginx().posted_accept_events().is_empty()
        || !nginx().posted_next_events().is_empty()
        || posted::any_delayed(cycle);
    match if has_work { 0 } else { TIMERS.find() } {
        1.. if settings().timer_resolution => INFINITE,
        timeout => timeout,
    }
}

#[inline(never)]
fn admit(cycle: Cycle, slice: &mut Slice) {
    loop {
        let Some(entry) = BACKLOG.borrow_mut().pop(|| slice.is_over()) else { return };
        match entry {
            Entry::Connection(work) => {
                if let Some(ready) = work.still_ready() {
                    lag::set_waiting_since(work.waiting_since);
                    poll::deliver(cycle, ready, dispatch::run_io);
                }
                slice.count();
            }
            Entry::Listener(turn) => {
                listener::take_turn(cycle, turn);
                slice.count();
            }
            Entry::Polled(time) if listener::drain_before(time) => continue,
            Entry::Polled(time) | Entry::Drained(time) => {
                TIMEOUTS.advance(time);
                fire(&TIMEOUTS);
            }
        }
        settle(cycle);
    }
}
