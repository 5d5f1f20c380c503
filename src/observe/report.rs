//! The records summed by slot, and the catalogue of metrics that both formats print.

use std::collections::BTreeMap;

use super::record::{BOUNDS, Histogram, Modes, Record};
use super::seconds;

/// A metric: its name without prefix or `_total`, its help text, and how to read it.
pub struct Metric<Read> {
    pub name: &'static str,
    pub help: &'static str,
    read: Read,
}

impl<Read> Metric<Read> {
    /// Whether its values are nanoseconds, to be shown as seconds.
    pub fn is_time(&self) -> bool {
        self.name.ends_with("_seconds")
    }
}

/// Reads a figure. The time is given if the record's owner is alive.
type Read = fn(&Record, Option<u64>) -> u64;
/// Reads a live worker's figure, and merges it into what others of its slot and state gave.
type Merge = fn(u64, &Record, u64) -> u64;
type Locate = fn(&Record) -> &Histogram;

pub const COUNTERS: [Metric<Read>; 6] = [
    Metric { name: "events", help: "I/O and posted events handled.", read: |r, _| r.events.get() },
    Metric { name: "timers_fired", help: "Timers fired.", read: |r, _| r.timers_fired.get() },
    Metric {
        name: "timeouts_met",
        help: "Timeouts that were due and then met by their answer.",
        read: |r, _| r.timeouts_met.get(),
    },
    Metric {
        name: "stalls",
        help: "Handlers that ran longer than evcore_stall_threshold.",
        read: |r, _| r.stalls.get(),
    },
    Metric {
        name: "busy_seconds",
        help: "Time spent outside the poll.",
        read: |r, now| r.busy.read(now),
    },
    Metric {
        name: "idle_seconds",
        help: "Time spent in the poll.",
        read: |r, now| r.idle.read(now),
    },
];

pub const GAUGES: [Metric<Merge>; 3] = [
    Metric { name: "workers", help: "Worker processes.", read: |sum, _, _| sum + 1 },
    Metric {
        name: "timers_armed",
        help: "Timers armed.",
        read: |sum, r, _| sum + r.timers_armed.get().unwrap_or(0),
    },
    Metric {
        name: "current_handler_seconds",
        help: "How long the current handler has been running.",
        read: |longest, r, now| match r.handler_since.get() {
            0 => longest,
            since => longest.max(now.saturating_sub(since)),
        },
    },
];

pub const HISTOGRAMS: [Metric<Locate>; 2] = [
    Metric {
        name: "loop_duration_seconds",
        help: "Busy time of an iteration of the event loop.",
        read: |r| &r.loop_duration,
    },
    Metric {
        name: "timer_lateness_seconds",
        help: "Time from a timer's deadline to its handler.",
        read: |r| &r.timer_lateness,
    },
];

/// One slot's figures, each array in the order of its catalogue.
#[derive(Debug, Default)]
pub struct Slot {
    pub counters: [u64; COUNTERS.len()],
    pub histograms: [Distribution; HISTOGRAMS.len()],
    /// The live workers, by state.
    pub states: BTreeMap<&'static str, State>,
}

#[derive(Debug, Default)]
pub struct State {
    pub gauges: [u64; GAUGES.len()],
    pub scheduling: &'static str,
    pub timers: &'static str,
}

#[derive(Debug, Default)]
pub struct Distribution {
    sum: u64,
    counts: [u64; BOUNDS.len() + 1],
}

impl Distribution {
    pub fn sum(&self) -> f64 {
        seconds(self.sum)
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bucket's upper bound in seconds, and its own count.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        BOUNDS.map(seconds).into_iter().chain([f64::INFINITY]).zip(self.counts)
    }

    fn add(&mut self, histogram: &Histogram) {
        self.sum = self.sum.wrapping_add(histogram.sum.get());
        self.counts.iter_mut().zip(&histogram.buckets).for_each(|(sum, count)| *sum += count.get());
    }
}

pub type Slots = BTreeMap<u32, Slot>;

pub fn collect(records: impl Iterator<Item = (u32, &'static Record, bool)>, now: u64) -> Slots {
    let mut slots = Slots::new();
    for (number, record, alive) in records {
        let slot = slots.entry(number).or_default();
        for (sum, metric) in slot.counters.iter_mut().zip(&COUNTERS) {
            *sum += (metric.read)(record, alive.then_some(now));
        }
        for (sum, metric) in slot.histograms.iter_mut().zip(&HISTOGRAMS) {
            sum.add((metric.read)(record));
        }
        if alive {
            let Modes { prompt, tree, shutting_down } = record.modes();
            let state = slot
                .states
                .entry(if shutting_down { "shutting_down" } else { "active" })
                .or_default();
            state.scheduling = if prompt { "prompt" } else { "stock" };
            state.timers = if tree { "rbtree" } else { "wheel" };
            for (value, metric) in state.gauges.iter_mut().zip(&GAUGES) {
                *value = (metric.read)(*value, record, now);
            }
        }
    }
    slots
}
