//! Noticing a worker that has no time to spare although no one handler is long.

use std::cmp::Reverse;

use super::line;
use super::thread::Clock;
use crate::observe::sample::Sample;
use crate::observe::{Record, SECOND};

/// A worker is saturated if it is busy for this share of this time.
const BUSY_PERCENT: u64 = 90;
const WINDOW: u64 = 5 * SECOND;

/// In the last part of a window it is sampled, which explains even a handler that has no name.
const SAMPLING: u64 = SECOND;
const MOST_SAMPLES: usize = 20;

/// The least time between two lines.
const QUIET: u64 = 60 * SECOND;

pub struct Saturation {
    record: &'static Record,
    cpu: Clock,
    /// The figures when the worker last had time to spare.
    start: Option<Reading>,
    /// Each with its handler.
    samples: Vec<(usize, Sample)>,
    quiet_until: u64,
}

struct Reading {
    time: u64,
    busy: u64,
    stalled: u64,
    cpu: u64,
    handlers: Vec<(usize, u64)>,
}

impl Saturation {
    pub fn new(record: &'static Record, cpu: Clock) -> Saturation {
        Saturation { record, cpu, start: None, samples: Vec::new(), quiet_until: 0 }
    }

    /// Returns a line for the log when one is due.
    pub fn check(
        &mut self,
        now: u64,
        sample: impl FnOnce() -> Option<(usize, Sample)>,
    ) -> Option<String> {
        if now + WINDOW < self.quiet_until {
            return None;
        }
        let end = self.read(now);
        let start = self.start.take_if(|start| {
            line::percent(end.busy.saturating_sub(start.busy), now - start.time) >= BUSY_PERCENT
        });
        let Some(start) = start else {
            self.samples.clear();
            self.start = Some(end);
            return None;
        };

        if now - start.time < WINDOW {
            if now - start.time >= WINDOW - SAMPLING && self.samples.len() < MOST_SAMPLES {
                self.samples.extend(sample());
            }
            self.start = Some(start);
            return None;
        }
        let line = self.describe(&start, &end);
        if line.is_some() {
            self.quiet_until = now + QUIET;
        }
        line
    }

    /// `None` if the time went mostly to stalls, which have their own reports.
    fn describe(&self, start: &Reading, end: &Reading) -> Option<String> {
        let length = end.time - start.time;
        if end.stalled.saturating_sub(start.stalled) > length / 2 {
            return None;
        }
        let spent = |(&(_, before), &(handler, after)): (&(usize, u64), &(usize, u64))| {
            (handler, after.saturating_sub(before))
        };
        let mut handlers: Vec<_> = start.handlers.iter().zip(&end.handlers).map(spent).collect();
        handlers.sort_by_key(|&(_, time)| Reverse(time));
        let of_busiest = self.samples.iter().filter(|(handler, _)| *handler == handlers[0].0);
        let saturated = line::Saturated {
            length,
            cpu: end.cpu.saturating_sub(start.cpu),
            handlers: &handlers,
            sample: Sample::typical(of_busiest.map(|(_, sample)| sample)),
        };
        Some(saturated.to_string())
    }

    fn read(&self, time: u64) -> Reading {
        Reading {
            time,
            busy: self.record.busy.read(Some(time)),
            // A long handler that is still running is a stall in the making.
            stalled: self.record.stall_time.get() + self.record.handler_time(time),
            cpu: self.cpu.read(),
            handlers: self.record.handlers.all().collect(),
        }
    }
}
