//! One worker's figures. All zeros is a valid, unused record. Times are in nanoseconds.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::handlers::HandlerTimes;

/// The histograms' upper bounds. One more bucket takes the rest.
pub const BOUNDS: [u64; 16] = {
    const US: u64 = 1_000;
    const MS: u64 = 1_000_000;
    [
        100 * US,
        250 * US,
        500 * US,
        MS,
        2500 * US,
        5 * MS,
        10 * MS,
        25 * MS,
        50 * MS,
        100 * MS,
        250 * MS,
        500 * MS,
        1000 * MS,
        2500 * MS,
        5000 * MS,
        10_000 * MS,
    ]
};

/// A number with one writer, who therefore needs no locked instruction.
#[repr(transparent)]
pub struct Figure(AtomicU64);

impl Figure {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}

/// A figure that is left off the status page until it has been set.
#[repr(transparent)]
pub struct OptionalFigure(Figure);

impl OptionalFigure {
    pub fn get(&self) -> Option<u64> {
        self.0.get().checked_sub(1)
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.set(value + 1);
    }
}

#[repr(C)]
pub struct Histogram {
    pub sum: Figure,
    pub buckets: [Figure; BOUNDS.len() + 1],
}

impl Histogram {
    #[inline]
    pub fn observe(&self, value: u64) {
        self.sum.add(value);
        self.buckets[BOUNDS.iter().take_while(|&&bound| value > bound).count()].add(1);
    }
}

/// Time spent in a state. A reading includes the spell in progress, so a worker that is asleep
/// or stuck still shows where its time goes.
#[repr(C)]
pub struct Stopwatch {
    total: AtomicU64,
    /// 0 while stopped.
    since: AtomicU64,
    /// The highest reading given out, which only readers write. A reader that races the worker
    /// can be a little off, and Prometheus takes any decrease for a restart.
    shown: AtomicU64,
}

impl Stopwatch {
    #[inline]
    pub fn start(&self, now: u64) {
        self.since.store(now, Relaxed);
    }

    /// Returns the length of the spell that ends.
    #[inline]
    pub fn stop(&self, now: u64) -> u64 {
        let spell = self.spell(now);
        self.since.store(0, Relaxed);
        // A reader that sees the new total also sees the watch stopped, and so counts it once.
        self.total.store(self.total.load(Relaxed) + spell, Release);
        spell
    }

    pub fn is_running(&self) -> bool {
        self.since.load(Relaxed) != 0
    }

    pub fn read(&self, now: Option<u64>) -> u64 {
        let reading = self.total.load(Acquire) + now.map_or(0, |now| self.spell(now));
        self.shown.fetch_max(reading, Relaxed).max(reading)
    }

    /// Goes on from what readers have seen, wherever the last owner died.
    fn inherit(&self) {
        self.since.store(0, Relaxed);
        self.total.store(self.read(None), Release);
    }

    #[inline]
    fn spell(&self, now: u64) -> u64 {
        match self.since.load(Relaxed) {
            0 => 0,
            since => now.saturating_sub(since),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Modes {
    pub prompt: bool,
    pub tree: bool,
    pub shutting_down: bool,
}

/// The busiest figures come first, to share cache lines.
#[repr(C, align(128))]
pub struct Record {
    /// When the running handler began; 0 if none is running.
    pub handler_since: Figure,
    pub events: Figure,
    pub timers_armed: OptionalFigure,
    pub timeouts_met: Figure,
    pub busy: Stopwatch,
    pub idle: Stopwatch,
    pub loop_duration: Histogram,
    pub connections: Figure,
    pub accepts: Figure,
    /// Time in the queue, in each lane.
    pub light_wait: Histogram,
    pub heavy_wait: Histogram,
    pub timers_fired: Figure,
    pub timer_lateness: Histogram,
    pub stalls: Figure,
    pub stall_time: Figure,
    pub handlers: HandlerTimes,
    /// The owners that died without giving it up. Whoever notices counts one.
    pub(super) restarts: AtomicU64,
    /// The busy time of the earlier owners.
    pub(super) inherited_busy: Figure,
    modes: [AtomicBool; 3],
    /// The process that writes this record; 0 if none does.
    pub(super) owner: AtomicU32,
    /// One more than the slot that this record belongs to for good; 0 until it is first used.
    pub(super) slot: AtomicU32,
}

impl Record {
    pub const fn new() -> Record {
        // SAFETY: it is made of atomic integers and booleans.
        unsafe { std::mem::zeroed() }
    }

    /// How long the current handler has been running, or 0.
    pub fn handler_time(&self, now: u64) -> u64 {
        match self.handler_since.get() {
            0 => 0,
            since => now.saturating_sub(since),
        }
    }

    pub fn set_modes(&self, modes: Modes) {
        for (flag, on) in self.modes.iter().zip([modes.prompt, modes.tree, modes.shutting_down]) {
            flag.store(on, Relaxed);
        }
    }

    pub(super) fn modes(&self) -> Modes {
        let [prompt, tree, shutting_down] = self.modes.each_ref().map(|flag| flag.load(Relaxed));
        Modes { prompt, tree, shutting_down }
    }

    /// Keeps the last owner's counters and clears its gauges.
    pub(super) fn inherit(&self) {
        self.handler_since.set(0);
        self.timers_armed.0.set(0);
        self.connections.set(0);
        self.busy.inherit();
        self.idle.inherit();
        self.inherited_busy.set(self.busy.read(None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_belongs_to_its_own_bucket() {
        let histogram = Record::new().loop_duration;
        for value in [0, BOUNDS[0], BOUNDS[0] + 1, BOUNDS[15], BOUNDS[15] + 1] {
            histogram.observe(value);
        }
        let counts = histogram.buckets.each_ref().map(Figure::get);
        assert_eq!(counts, [2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1]);
    }

    #[test]
    fn a_stopwatch_never_goes_back_when_its_owner_dies_mid_spell() {
        let watch = Record::new().busy;
        watch.start(100);
        assert_eq!(watch.read(Some(160)), 60);
        assert_eq!(watch.read(None), 60);
        watch.inherit();
        watch.start(1000);
        watch.stop(1005);
        assert_eq!(watch.read(Some(2000)), 65);
    }
}
