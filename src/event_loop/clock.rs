//! The loop's one reading of the clock between handlers, in nanoseconds.

use std::cell::Cell;

use super::{nginx, settings};
use crate::nginx::Global;

pub const US: u64 = 1_000;
pub const MS: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;

struct Clock {
    last: Cell<u64>,
    /// When nginx's cached clock goes out of date.
    next_msec: Cell<u64>,
}

static CLOCK: Global<Clock> = Global(Clock { last: Cell::new(0), next_msec: Cell::new(0) });

pub fn start() {
    CLOCK.next_msec.set(0);
    read();
}

#[inline(always)]
pub fn read() -> u64 {
    CLOCK.last.set(nginx().monotonic_ns());
    last()
}

#[inline(always)]
pub fn last() -> u64 {
    CLOCK.last.get()
}

/// Brings nginx's clock up to the last reading, or under `timer_resolution` to the last alarm.
#[inline(always)]
pub fn update_nginx() {
    if settings().timer_resolution {
        if nginx().event_timer_alarm() != 0 {
            nginx().clear_timer_alarm();
            nginx().time_update();
        }
    } else if last() >= CLOCK.next_msec.get() {
        CLOCK.next_msec.set((last() / MS + 1) * MS);
        nginx().time_update();
    }
}
