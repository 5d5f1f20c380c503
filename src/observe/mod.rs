//! What a worker shows of itself: figures that all workers share, and reports of stalls.
//!
//! The event loop tells one [`Observer`] when each poll and each handler begins and ends. Times
//! are nanoseconds of `CLOCK_MONOTONIC`.
//!
//! - [`record`]: one worker's figures, which it writes with plain stores.
//! - [`zone`]: the shared memory, and who owns which record.
//! - [`report`]: the records summed by slot; [`json`] and [`prometheus`] print that.
//! - [`stall`]: the report on a handler that ran too long.

mod json;
mod lag;
mod linger;
mod prometheus;
mod record;
mod report;
mod stall;
mod zone;

use std::cell::Cell;
use std::io;

use crate::nginx::{Cycle, Event};
pub use lag::{Lag, Window};
pub use linger::Linger;
pub use record::{Modes, Record};
use stall::{Stalls, Suspect};
use zone::Zone;

const MS: u64 = 1_000_000;
const SECOND: u64 = 1_000_000_000;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A format of the status page.
#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Prometheus,
}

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
    suspect: Suspect,
    since: u64,
}

pub struct Observer {
    zone: Zone,
    stalls: Stalls,
    /// `u64::MAX` for off.
    stall_threshold: Cell<u64>,
}

impl Observer {
    pub const fn new() -> Observer {
        Observer { zone: Zone::new(), stalls: Stalls::new(), stall_threshold: Cell::new(u64::MAX) }
    }

    /// Maps the memory that holds all workers' figures, unless that is done. For the master.
    pub fn create_zone(&self) -> io::Result<()> {
        self.zone.create()
    }

    /// Begins to observe this process. Its figures are shown if it has a slot.
    pub fn start(
        &'static self,
        _: Cycle,
        slot: Option<u32>,
        stall_threshold: Option<u64>,
        now: u64,
    ) {
        self.zone.claim(slot);
        self.stall_threshold.set(stall_threshold.unwrap_or(u64::MAX));
        self.record().busy.start(now);
    }

    /// After this, none of the observer's code runs unless it is called.
    pub fn stop(&self) {
        self.zone.release();
    }

    #[inline]
    pub fn poll_begins(&self, now: u64) {
        let record = self.record();
        record.loop_duration.observe(record.busy.stop(now));
        record.idle.start(now);
    }

    #[inline]
    pub fn poll_ended(&self, now: u64) {
        self.record().idle.stop(now);
        self.record().busy.start(now);
    }

    #[inline]
    pub fn handler_begins(&self, event: Event, cause: Cause, now: u64) -> Running {
        self.record().handler_since.set(now);
        Running { suspect: Suspect::new(event, cause), since: now }
    }

    /// The event may have been freed. Returns true if this call itself took time, to write a
    /// report, so that `now` is out of date.
    #[inline]
    pub fn handler_ended(&self, running: Running, now: u64) -> bool {
        let record = self.record();
        record.handler_since.set(0);
        let is_timer = running.suspect.cause == Cause::Timer;
        if is_timer { &record.timers_fired } else { &record.events }.add(1);
        let duration = now.saturating_sub(running.since);
        let stalled = duration > self.stall_threshold.get();
        if stalled {
            record.stalls.add(1);
            self.stalls.report(running.suspect, duration, now);
        }
        stalled
    }

    /// This process's figures.
    #[inline]
    pub fn record(&self) -> &Record {
        self.zone.mine()
    }

    /// The status page: its content type and its body.
    pub fn status(&self, format: Format, _: Cycle, now: u64) -> (&'static str, String) {
        let slots = report::collect(self.zone.records(), now);
        match format {
            Format::Json => (json::CONTENT_TYPE, json::render(&slots)),
            Format::Prometheus => (prometheus::CONTENT_TYPE, prometheus::render(slots)),
        }
    }
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}
