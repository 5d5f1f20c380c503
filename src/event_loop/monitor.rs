//! Calls handlers, times them, and keeps this worker's figures.

use std::cell::Cell;

use super::clock::{self, MS};
use super::{OBSERVER, lag, nginx, settings};
use crate::nginx::{Cycle, Event, Global, Msec};
use crate::observe::Cause;
use crate::timers::{Due, TIMERS};

/// Whether the clock's last reading is too old to time an iteration from.
static STARTING: Global<Cell<bool>> = Global(Cell::new(true));

pub fn start(cycle: Cycle) {
    clock::start();
    lag::start();
    let threshold = Some(settings().stall_threshold).filter(|&ns| ns != u64::MAX);
    OBSERVER.0.start(cycle, settings().slot, threshold, clock::last());
    STARTING.set(true);
}

/// Between iterations nginx does next to nothing, except at start-up and at shutdown.
#[inline(always)]
pub fn begin_iteration() {
    if STARTING.take() || nginx().exiting() != 0 {
        clock::read();
        publish_timers();
    }
}

#[inline(always)]
pub fn end_iteration() {
    publish_timers();
}

#[inline(always)]
pub fn publish_timers() {
    OBSERVER.record().timers_armed.set(TIMERS.armed());
    OBSERVER.record().timeouts_met.add(TIMERS.take_met());
}

/// Runs a poll, which ends one spell of work and begins the next. Returns how long it took.
#[inline(always)]
pub fn idle<T>(poll: impl FnOnce() -> T) -> (T, u64) {
    let began = clock::last();
    OBSERVER.poll_begins(began);
    let result = poll();
    OBSERVER.poll_ended(clock::read());
    (result, clock::last().saturating_sub(began))
}

/// Runs the handler of an I/O event. Returns how long it took.
#[inline(always)]
pub fn run_io(event: Event) -> u64 {
    let kind = match (event.is_accept(), event.is_write()) {
        (true, _) => {
            lag::note_accept();
            Cause::Accept
        }
        (_, true) => Cause::Write,
        _ => Cause::Read,
    };
    run(event, kind)
}

/// Runs the handler of a posted event. Returns how long it took.
#[inline(always)]
pub fn run_posted(event: Event) -> u64 {
    run(event, Cause::Posted)
}

/// Runs a timer's handler. Returns how long it took.
#[inline(always)]
pub fn run_timer(due: Due) -> u64 {
    let now = clock::last();
    let whole_msecs = ((now / MS) as Msec).wrapping_sub(due.deadline) as i64;
    let lateness = whole_msecs.saturating_mul(MS as i64).saturating_add((now % MS) as i64);
    // A negative delay can put a deadline before the machine started.
    let lateness = (lateness.max(0) as u64).min(now);
    OBSERVER.record().timer_lateness.observe(lateness);
    let batch = lag::set_waiting_since(now - lateness);
    let duration = run(due.event, Cause::Timer);
    lag::set_waiting_since(batch);
    duration
}

/// When the running handler began, or `None` outside one.
#[inline(always)]
pub fn handler_since() -> Option<u64> {
    Some(OBSERVER.record().handler_since.get()).filter(|&since| since != 0)
}

#[inline(always)]
fn run(event: Event, cause: Cause) -> u64 {
    let start = clock::last();
    let running = OBSERVER.handler_begins(event, cause, start);
    event.call();
    let duration = clock::read().saturating_sub(start);
    if OBSERVER.handler_ended(running, clock::last()) {
        clock::read();
    }
    duration
}
