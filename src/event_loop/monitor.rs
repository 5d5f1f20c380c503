//! Calls handlers, times them, and keeps this worker's figures.

use std::cell::Cell;

use super::clock::{self, MS};
use super::{lag, nginx, settings, stall};
use crate::nginx::{Event, Global, Msec};
use crate::stats;
use crate::timers::{Due, TIMERS};

/// Whether the clock's last reading is too old to time an iteration from.
static STARTING: Global<Cell<bool>> = Global(Cell::new(true));

pub fn start() {
    clock::start();
    lag::start();
    stats::mine().busy.start(clock::last());
    STARTING.set(true);
}

/// Between iterations nginx does next to nothing, except at start-up and at shutdown.
#[inline(always)]
pub fn begin_iteration() {
    if STARTING.take() || nginx().exiting() != 0 {
        clock::read();
        stall::sample_cpu();
        publish_timers();
    }
}

#[inline(always)]
pub fn end_iteration() {
    stats::mine().handler_since.set(0);
    publish_timers();
}

#[inline(always)]
pub fn publish_timers() {
    stats::mine().timers_armed.set(TIMERS.armed());
    stats::mine().timeouts_met.add(TIMERS.take_met());
}

/// Runs a poll, which ends one spell of work and begins the next. Returns how long it took.
#[inline(always)]
pub fn idle<T>(poll: impl FnOnce() -> T) -> (T, u64) {
    let record = stats::mine();
    let busy = record.busy.stop(clock::last());
    record.loop_duration.observe(busy);
    record.idle.start(clock::last());
    let result = poll();
    let idle = record.idle.stop(clock::read());
    record.busy.start(clock::last());
    (result, idle)
}

/// Runs the handler of an I/O event. Returns how long it took.
#[inline(always)]
pub fn run_io(event: Event) -> u64 {
    stats::mine().events.add(1);
    let kind = match (event.is_accept(), event.is_write()) {
        (true, _) => {
            lag::note_accept();
            "accept"
        }
        (_, true) => "write",
        _ => "read",
    };
    run(event, kind)
}

/// Runs the handler of a posted event. Returns how long it took.
#[inline(always)]
pub fn run_posted(event: Event) -> u64 {
    stats::mine().events.add(1);
    run(event, "posted")
}

/// Runs a timer's handler. Returns how long it took.
#[inline(always)]
pub fn run_timer(due: Due) -> u64 {
    let now = clock::last();
    let whole_msecs = ((now / MS) as Msec).wrapping_sub(due.deadline) as i64;
    let lateness = whole_msecs.saturating_mul(MS as i64).saturating_add((now % MS) as i64);
    // A negative delay can put a deadline before the machine started.
    let lateness = (lateness.max(0) as u64).min(now);
    stats::mine().timers_fired.add(1);
    stats::mine().timer_lateness.observe(lateness);
    let batch = lag::set_waiting_since(now - lateness);
    let duration = run(due.event, "timer");
    lag::set_waiting_since(batch);
    duration
}

/// When the running handler began, or `None` outside one.
#[inline(always)]
pub fn handler_since() -> Option<u64> {
    Some(stats::mine().handler_since.get()).filter(|&since| since != 0)
}

#[inline(always)]
fn run(event: Event, kind: &'static str) -> u64 {
    let start = clock::last();
    stats::mine().handler_since.set(start);
    let suspect = stall::call(event, kind);
    let duration = clock::read().saturating_sub(start);
    if duration > settings().stall_threshold {
        stall::report(suspect, duration);
    }
    stall::note_work(duration);
    duration
}
