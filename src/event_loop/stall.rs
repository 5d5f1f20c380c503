//! The line that names a handler that ran too long.

use std::cell::Cell;

use super::clock::{self, MS, SECOND};
use super::{nginx, settings};
use crate::nginx::Global;
use crate::nginx::log::{WARN, log};
use crate::nginx::symbols::Handler;
use crate::stats;

/// Lines that may come at once. After them there is one a second.
const BURST: u64 = 5;

/// What is known of an event before its handler runs.
pub struct Suspect {
    pub kind: &'static str,
    pub handler: usize,
    pub connection: u64,
}

struct Stalls {
    /// The thread's CPU time at the last sample, and the handlers' time since.
    cpu: Cell<u64>,
    work: Cell<u64>,
    /// When the allowance of lines will be whole again.
    refilled: Cell<u64>,
    unlogged: Cell<u64>,
}

static STALLS: Global<Stalls> = Global(Stalls {
    cpu: Cell::new(0),
    work: Cell::new(0),
    refilled: Cell::new(0),
    unlogged: Cell::new(0),
});

/// CPU time costs a system call, so it is sampled only after each eighth of the threshold's worth
/// of work. That is fine enough to tell what a stall was mostly made of.
#[inline(always)]
pub fn note_work(duration: u64) {
    STALLS.work.set(STALLS.work.get() + duration);
    if STALLS.work.get() > settings().stall_threshold / 8 {
        sample_cpu();
    }
}

#[cold]
pub fn sample_cpu() {
    STALLS.cpu.set(nginx().cpu_ns());
    STALLS.work.set(0);
}

#[cold]
pub fn report(suspect: Suspect, duration: u64) {
    stats::mine().stalls.add(1);

    let now = clock::last();
    let refilled = STALLS.refilled.get().max(now) + SECOND;
    if refilled - now > BURST * SECOND {
        return STALLS.unlogged.set(STALLS.unlogged.get() + 1);
    }
    STALLS.refilled.set(refilled);

    let on_cpu = nginx().cpu_ns().saturating_sub(STALLS.cpu.get() + STALLS.work.get());
    let state = if 2 * on_cpu >= duration { "computing" } else { "off the CPU" };
    let connection = match suspect.connection {
        0 => String::new(),
        number => format!(", connection: *{number}"),
    };
    let unlogged = match STALLS.unlogged.take() {
        0 => String::new(),
        count => format!(", {count} earlier ones not logged"),
    };
    log!(
        WARN,
        "evcore: worker stalled for {} ms, {state}, event: {}, handler: {}{connection}{unlogged}",
        duration / MS,
        suspect.kind,
        Handler(suspect.handler),
    );
    // Looking up the name is not the next handler's time.
    clock::read();
}
