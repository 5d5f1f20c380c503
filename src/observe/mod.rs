//! What a worker shows of itself: [`figures`] that all workers share, and reports of [`stalls`],
//! which are made from [`sample`]s.
//!
//! The event loop tells one [`Observer`] when each poll and each handler begins and ends. Those
//! four calls are on every request's path, so they make only plain loads and stores. Times are
//! nanoseconds of `CLOCK_MONOTONIC`.

mod figures;
mod futex;
mod lag;
mod linger;
mod sample;
mod stalls;

use std::cell::RefCell;
use std::io;

use crate::nginx::accept_queue::accept_queues;
use crate::nginx::{Cycle, Event, Msec};
pub use figures::{Format, Modes, Record};
use figures::{HandlerNames, Report, Zone};
pub use lag::{Lag, Window};
pub use linger::Linger;
use stalls::Stalls;

const MS: u64 = 1_000_000;
const SECOND: u64 = 1_000_000_000;

/// Why a handler is called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Read,
    Write,
    Accept,
    Posted,
    Timer,
}

impl Cause {
    /// Each at the index that is its value.
    const ALL: [Cause; 5] = [Cause::Read, Cause::Write, Cause::Accept, Cause::Posted, Cause::Timer];

    fn name(self) -> &'static str {
        ["read", "write", "accept", "posted", "timer"][self as usize]
    }

    /// For an event that the kernel has reported.
    #[inline]
    pub fn of(event: Event) -> Cause {
        match (event.is_accept(), event.is_write()) {
            (true, _) => Cause::Accept,
            (_, true) => Cause::Write,
            _ => Cause::Read,
        }
    }
}

/// A handler that has begun.
#[must_use]
pub struct Running {
    handler: usize,
    cause: Cause,
    since: u64,
}

pub struct Observer {
    zone: Zone,
    stalls: Stalls,
    names: RefCell<HandlerNames>,
}

impl Observer {
    pub const fn new() -> Observer {
        Observer {
            zone: Zone::new(),
            stalls: Stalls::new(),
            names: RefCell::new(HandlerNames::new()),
        }
    }

    /// Maps the memory that holds all workers' figures, unless that is done. For the master.
    pub fn create_zone(&self) -> io::Result<()> {
        self.zone.create()
    }

    /// Begins to observe this process. Its figures are shown if it has a slot, and a thread
    /// watches it if it has a threshold.
    pub fn start(
        &'static self,
        cycle: Cycle,
        slot: Option<u32>,
        stall_threshold: Option<u64>,
        now: u64,
    ) {
        self.stop();
        self.zone.claim(slot);
        self.record().busy.start(now);
        if let Some(threshold) = stall_threshold {
            self.stalls.start(cycle, self.zone.mine(), threshold);
        }
    }

    /// After this, none of the observer's code runs unless it is called.
    pub fn stop(&self) {
        self.stalls.stop();
        self.zone.release();
    }

    #[inline]
    pub fn poll_begins(&self, timeout: Msec, now: u64) {
        self.stalls.poll_begins((timeout as u64).saturating_mul(MS));
        let record = self.record();
        record.loop_duration.observe(record.busy.stop(now));
        record.idle.start(now);
    }

    #[inline]
    pub fn poll_ended(&self, now: u64) {
        let record = self.record();
        let slept = record.idle.stop(now);
        record.busy.start(now);
        self.stalls.poll_ended(slept);
    }

    /// Call it from the function that calls the handler: a report's stack ends at that frame.
    #[inline(always)]
    pub fn handler_begins(&self, event: Event, cause: Cause, now: u64) -> Running {
        self.stalls.handler_begins(event, cause);
        self.record().handler_since.set(now);
        Running { handler: event.handler(), cause, since: now }
    }

    /// The event may have been freed. Returns true if this call itself took time, to write a
    /// report, so that `now` is out of date.
    #[inline]
    pub fn handler_ended(&self, running: Running, now: u64) -> bool {
        let (record, duration) = (self.record(), now.saturating_sub(running.since));
        record.handler_since.set(0);
        if running.cause == Cause::Timer { &record.timers_fired } else { &record.events }.add(1);
        record.handlers.add(running.handler, duration);
        let stalled = self.stalls.is_stall(duration);
        if stalled {
            record.stalls.add(1);
            record.stall_time.add(duration);
            self.stalls.report(running, now);
        }
        stalled
    }

    /// This process's figures.
    #[inline]
    pub fn record(&self) -> &Record {
        self.zone.mine()
    }

    /// The status page: its content type and its body.
    pub fn status(&self, format: Format, cycle: Cycle, now: u64) -> (&'static str, String) {
        let names = &mut self.names.borrow_mut();
        figures::render(Report::new(self.zone.records(), accept_queues(cycle), names, now), format)
    }
}
