//! The records summed by slot, and the catalogue of metrics that both formats print.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use super::record::{BOUNDS, Histogram, Modes, Record};
use super::seconds;
use crate::nginx::accept_queue::AcceptQueue;
use crate::nginx::symbols::Symbols;

/// A metric: its name without prefix or `_total`, its help text, and how to read it.
pub struct Metric<Read> {
    pub name: &'static str,
    pub help: &'static str,
    pub read: Read,
}

/// Whether a metric's values are nanoseconds, to be shown as seconds.
pub fn is_time(name: &str) -> bool {
    name.ends_with("_seconds")
}

/// Reads a figure. The time is given if the record's owner is alive.
type Read = fn(&Record, Option<u64>) -> u64;
/// Reads a live worker's figure, and merges it into what others of its slot and state gave.
type Merge = fn(u64, &Record, u64) -> Option<u64>;
type ReadQueue = fn(&AcceptQueue) -> u32;
type Locate = fn(&Record) -> &Histogram;

pub const COUNTERS: [Metric<Read>; 9] = [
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
        name: "stall_seconds",
        help: "Time spent in handlers that ran longer than evcore_stall_threshold.",
        read: |r, _| r.stall_time.get(),
    },
    Metric { name: "accepts", help: "Connections accepted.", read: |r, _| r.accepts.get() },
    Metric {
        name: "worker_restarts",
        help: "Workers that crashed or were killed.",
        read: |r, _| r.restarts.load(Relaxed),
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

pub const GAUGES: [Metric<Merge>; 4] = [
    Metric { name: "workers", help: "Worker processes.", read: |sum, _, _| Some(sum + 1) },
    Metric {
        name: "connections",
        help: "Connections open.",
        read: |sum, r, _| Some(sum + r.connections.get()),
    },
    Metric {
        name: "timers_armed",
        help: "Timers armed.",
        read: |sum, r, _| Some(sum + r.timers_armed.get()?),
    },
    Metric {
        name: "current_handler_seconds",
        help: "How long the current handler has been running.",
        read: |longest, r, now| Some(longest.max(r.handler_time(now))),
    },
];

pub const LISTENER_GAUGES: [Metric<ReadQueue>; 2] = [
    Metric {
        name: "listener_queue",
        help: "Connections waiting to be accepted.",
        read: |queue| queue.length,
    },
    Metric {
        name: "listener_queue_limit",
        help: "Connections that may wait to be accepted.",
        read: |queue| queue.limit,
    },
];

pub const HISTOGRAMS: [Metric<Locate>; 4] = [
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
    Metric {
        name: "light_wait_seconds",
        help: "Time that an event of a light client waited in the queue.",
        read: |r| &r.light_wait,
    },
    Metric {
        name: "heavy_wait_seconds",
        help: "Time that an event of a heavy client waited in the queue.",
        read: |r| &r.heavy_wait,
    },
];

/// One slot's figures, each array in the order of its catalogue.
#[derive(Debug, Default)]
pub struct Slot {
    pub counters: [u64; COUNTERS.len()],
    pub histograms: [Distribution; HISTOGRAMS.len()],
    /// The time in each handler, by its name.
    pub handlers: BTreeMap<String, u64>,
    /// The live workers, by state.
    pub states: BTreeMap<&'static str, State>,
}

#[derive(Debug, Default)]
pub struct State {
    pub gauges: [Option<u64>; GAUGES.len()],
    pub processes: Vec<Process>,
    pub scheduling: &'static str,
    pub timers: &'static str,
}

#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    /// Its own busy time, without that of the slot's other workers.
    pub busy: u64,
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

/// The names of the handlers that a page has shown, since finding one reads files.
pub struct HandlerNames(BTreeMap<usize, String>);

impl HandlerNames {
    pub const fn new() -> HandlerNames {
        HandlerNames(BTreeMap::new())
    }

    fn get(&mut self, handler: usize, symbols: &mut Symbols) -> &str {
        self.0.entry(handler).or_insert_with(|| symbols.handler(handler))
    }
}

/// All that a page shows.
#[derive(Debug)]
pub struct Report {
    pub slots: BTreeMap<u32, Slot>,
    pub listeners: Vec<AcceptQueue>,
}

impl Report {
    /// Each record comes with its slot, and with its owner if that is alive.
    pub fn new(
        records: impl Iterator<Item = (u32, &'static Record, Option<u32>)>,
        listeners: Vec<AcceptQueue>,
        names: &mut HandlerNames,
        now: u64,
    ) -> Report {
        let (mut slots, mut symbols) = (BTreeMap::<u32, Slot>::new(), Symbols::default());
        for (number, record, owner) in records {
            let slot = slots.entry(number).or_default();
            for (sum, metric) in slot.counters.iter_mut().zip(&COUNTERS) {
                *sum += (metric.read)(record, owner.map(|_| now));
            }
            for (sum, metric) in slot.histograms.iter_mut().zip(&HISTOGRAMS) {
                sum.add((metric.read)(record));
            }
            for (handler, time) in record.handlers.all().filter(|&(_, time)| time > 0) {
                *slot.handlers.entry(names.get(handler, &mut symbols).into()).or_default() += time;
            }
            if let Some(pid) = owner {
                slot.add_worker(record, pid, now);
            }
        }
        Report { slots, listeners }
    }
}

impl Slot {
    fn add_worker(&mut self, record: &Record, pid: u32, now: u64) {
        let Modes { prompt, tree, shutting_down } = record.modes();
        let state =
            self.states.entry(if shutting_down { "shutting_down" } else { "active" }).or_default();
        state.scheduling = if prompt { "prompt" } else { "stock" };
        state.timers = if tree { "rbtree" } else { "wheel" };
        for (value, metric) in state.gauges.iter_mut().zip(&GAUGES) {
            *value = (metric.read)(value.unwrap_or(0), record, now).or(*value);
        }
        let busy = record.busy.read(Some(now)).saturating_sub(record.inherited_busy.get());
        state.processes.push(Process { pid, busy });
    }
}
